"""Draw the subsets of the Bag of Little Bootstraps."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

_EXPONENT = 0.7
# A unit that would carry this share of a subset's information about a quantity is not left to chance.
_INFLUENTIAL_SHARE = 0.1


class Subset(NamedTuple):
    """Positions of units, and weights that add up to the size of the full data."""

    units: Int[np.ndarray, " member"]
    weights: Float[np.ndarray, " member"]


def subset_size(total: int, subsets: int) -> int:
    """How many of the `total` each subset holds."""
    return int(min(total**_EXPONENT, total / subsets))


def draw_subsets(
    counts: Float[np.ndarray, " unit"],
    subsets: int,
    seed: int,
    influence: Float[np.ndarray, " unit"] | None = None,
) -> list[Subset]:
    """Disjoint random subsets of the individuals, of whom each unit holds `counts`.

    `influence` is the largest share that one individual of a unit has in the variance of any quantity. Units
    with a large share, as in a rare category, join every subset under their own weight, so none lacks them.
    """
    total = int(counts.sum())
    size = subset_size(total, subsets)
    always = np.zeros(0, int)
    if influence is not None:
        always = np.flatnonzero(influence > _INFLUENTIAL_SHARE * size / total)
        always = always[np.argsort(-influence[always], kind="stable")]
        always = always[np.cumsum(counts[always]) <= size]
    others = counts.astype(np.int64)
    others[always] = 0
    ends = np.cumsum(others)
    size = min(size, ends[-1] // subsets)
    drawn = np.random.default_rng([seed, 1]).choice(ends[-1], (subsets, size), replace=False)
    found = []
    for individuals in drawn:
        units, times = np.unique(np.searchsorted(ends, individuals, side="right"), return_counts=True)
        weights = np.concatenate([times * ends[-1] / size, counts[always]])
        found.append(Subset(np.concatenate([units, always]), weights))
    return found
