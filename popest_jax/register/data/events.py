"""The kinds of year that a register can record for a person."""

import numpy as np
from jaxtyping import Bool, Int

# After the first four the person is listed. LOST is UNLISTED in data that record no returns, and the last two
# are an emigration or a death in a person's first year.
KINDS = range(11)
ARRIVED, STOCK, LISTED, RETURNED, EMIGRATED, DIED, STRUCK_OFF, UNLISTED, LOST, GONE, DEAD_ON_ARRIVAL = KINDS


def among(kind: Int[np.ndarray, " row"], *wanted: int) -> Bool[np.ndarray, " row"]:
    return np.isin(KINDS, wanted)[kind]


def is_listed(kind: Int[np.ndarray, " row"]) -> Bool[np.ndarray, " row"]:
    return kind <= RETURNED
