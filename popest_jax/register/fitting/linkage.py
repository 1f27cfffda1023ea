"""How overcoverage would move if a further share of people were never linked to any register."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.register.data.events import is_listed
from popest_jax.register.models.base import Model
from popest_jax.register.solvers.encoding import Encoded

SHARES = (0.0, 0.005, 0.01, 0.02, 0.05)

# The people listed and those absent, among the ever active and the never active, by year of entry and year.
Cohorts = Float[np.ndarray, "2 2 entry time"]


def cohorts(encoded: Encoded, model: Model, present: Float[np.ndarray, " doubtful"], years: int) -> Cohorts:
    """`present` is the chance of that in each step in doubt."""
    steps, doubtful = encoded.steps, encoded.packed.slot >= 0
    never = np.bincount(steps.person, steps.seen["pattern"]) == 0
    cell = (never * years + steps.time[steps.first])[steps.person] * years + steps.time
    listed = is_listed(steps.events["kind"])
    absent = (np.array(model.states) != "present").astype(float)[encoded.path.state]
    absent[doubtful] = 1 - present
    return np.reshape(
        [np.bincount(cell, one, 2 * years**2) for one in (listed, listed * absent)], (2, 2, years, years)
    )


def never_linked(counts: Cohorts, population: pd.DataFrame, times: range) -> pd.DataFrame:
    """Such people are among the never active, and are absent only as often as the rest of their cohort."""
    listed, absent = counts
    rate = absent.sum(axis=0) / np.maximum(listed.sum(axis=0), 1)
    never_active = np.diagonal(listed[1]) / np.maximum(np.diagonal(listed.sum(axis=0)), 1)
    frames, years = [], population["time"].to_numpy() - times[0]
    for share in SHARES:
        unlinked = np.minimum(share / np.maximum(never_active, 1e-300), 1)[:, None]
        mistaken = (unlinked * (absent[1] - rate * listed[1]).clip(min=0)).sum(axis=0)
        overcoverage = (population["overcoverage"] - mistaken[years] / population["registered"]).clip(lower=0)
        frames.append(
            pd.DataFrame({"share": share, "time": population["time"], "overcoverage": overcoverage})
        )
    return pd.concat(frames, ignore_index=True)
