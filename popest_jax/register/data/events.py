"""The kinds of year that a register can record for a person."""

import numpy as np
from jaxtyping import Bool, Int

# After the first four the person is listed. LOST is UNLISTED in data that record no returns, and the last two
# are an emigration or a death in a person's first year.
KINDS = range(11)
ARRIVED, STOCK, LISTED, RETURNED, EMIGRATED, DIED, STRUCK_OFF, UNLISTED, LOST, GONE, DEAD_ON_ARRIVAL = KINDS


def among(kind: Int[np.ndarray, " row"], *wanted: int) -> Bool[np.ndarray, " row"]:
    """Whether each year is of one of these kinds."""
    return np.int16(sum(1 << one for one in set(wanted))) >> kind & 1 == 1


def is_listed(kind: Int[np.ndarray, " row"]) -> Bool[np.ndarray, " row"]:
    """Whether the person is on the population register at the end of each year."""
    return kind <= RETURNED
