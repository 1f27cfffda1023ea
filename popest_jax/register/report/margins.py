"""The counts of a result as one set of cells, with every sum that ties some of them to others.

Levels add up to the whole. The people listed in a year are those of the year before, plus and minus its
flows, and so are the absent. Patterns add up to each register's total, and to the people who were scored.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from popest_jax.register.report.suppression import Cells, Mask, Sums, withhold

# What withholding each yearly count costs: for everyone, and for one level of a breakdown.
_COSTS = {
    "registered": (3000, 30),
    "present": (3000, 30),
    "signs_of_life": (100, 6),
    "silent": (1, 1),  # Never published, but it is the difference of two counts that are.
    "entries": (20, 3),
    "recorded_exits": (4, 2),
    "recorded_returns": (4, 2),
    "recorded_deaths": (4, 2),
    "struck_off": (4, 2),
    "unrecorded_exits": (6, 2),
    "unrecorded_returns": (6, 2),
    "unrecorded_deaths": (6, 2),
}
COUNTS = tuple(_COSTS)
ESTIMATES = ("present", "unrecorded_exits", "unrecorded_returns", "unrecorded_deaths")
EVENTS = {
    "death": "recorded_deaths",
    "emigration": "recorded_exits",
    "reimmigration": "recorded_returns",
    "struck_off": "struck_off",
}
_NO_REGISTER, _ANY_OTHER = "(no register)", "(any other)"

Yearly = Float[np.ndarray, "group year count"]
# The groups on one side add up to those on the other. Group 0 is everyone.
Partition = tuple[Sequence[int], Sequence[int]]


def _at(*names: str) -> list[int]:
    return [COUNTS.index(name) for name in names]


def cells_to_withhold(
    yearly: Yearly, years: Sequence[int], partitions: Sequence[Partition], goodness: pd.DataFrame, limit: int
) -> tuple[Bool[np.ndarray, "group year count"], Bool[np.ndarray, " row"]]:
    """Which yearly counts, and which rows of `goodness`, must go so that no count below `limit` follows.

    Args:
        yearly: the `COUNTS`, with 0 where there is none. It has no group for capture histories.
        partitions: the sums among its groups.
    """
    grid = np.arange(yearly.size).reshape(yearly.shape)
    rows = goodness.assign(cell=yearly.size + np.arange(len(goodness)))
    sums, rare = _pattern_sums(rows, yearly.size + len(rows))
    if len(yearly):
        sums += [*_yearly_sums(yearly, grid, partitions), *_ties(rows, grid[0], years)]
    value = np.concatenate([yearly.ravel(), goodness["observed"], rare]).astype(float)
    is_estimate = np.isin(np.arange(len(value)), grid[..., _at(*ESTIMATES)])
    small = (value > 1e-9) & (value < limit)
    hidden = small.copy()
    hidden[grid[_whole_rows(yearly[..., 0], partitions, limit)]] = True
    hidden[grid[..., _at("silent")]] = hidden[yearly.size + len(rows) :] = True

    goal = np.where(small & ~is_estimate, np.maximum(limit, value + 1), value + 1)
    cost = np.concatenate([_yearly_costs(yearly).ravel(), np.ones(len(rows) + len(rare))])
    cost[yearly.size :][value[yearly.size :] == 0] = np.inf
    # An event's row is its flow again, and may be zero or not as that may.
    for added, taken in _ties(rows[rows["kind"] == "event"], grid[0], years) if len(yearly) else ():
        cost[added] = np.where(np.isinf(cost[taken]), cost[added], 1)
    # Nothing needs to be in doubt that is neither shown nor small, nor a zero that everyone shares.
    unshown = np.append(grid[..., _at("silent")], np.arange(yearly.size + len(rows), len(value)))
    is_known = np.isin(np.arange(len(value)), unshown) & ~small
    is_known[grid[1:][np.broadcast_to(yearly[:1] == 0, yearly[1:].shape)]] = True
    goal[is_known] = value[is_known]
    is_flow_estimate = np.isin(np.arange(len(value)), grid[..., _at(*ESTIMATES[1:])])
    # An estimate is nobody's record, so the number present is not given up for its sake.
    least, worth = np.where(is_estimate, 0, value.clip(max=1)), np.where(is_flow_estimate, 15, 1e6)
    cells = Cells(value, goal, least, cost * (1 + np.log1p(value) / 10), worth)

    series = [group[:, flow] for group in grid for flow in _at(*EVENTS.values())]
    series += [found.to_numpy() for _, found in rows.groupby(["kind", "name"])["cell"]]

    def spread(hidden: Mask) -> Mask:
        hidden = hidden.copy()
        # The number present, or with a sign of life, is close to the number listed.
        hidden[grid[hidden[grid[..., 0]]][:, _at("present", "signs_of_life")]] = True
        # A fitted probability comes close to giving the total over the years.
        for cell in series:
            if hidden[cell].sum() == 1 and value[cell][hidden[cell]] > 0:
                others = cell[~hidden[cell]]
                hidden[others[np.argsort(cells.cost[others], kind="stable")[:1]]] = True
        return hidden

    hidden = withhold(cells, sums, hidden, spread)
    return hidden[grid], hidden[rows["cell"]]


def _whole_rows(
    registered: Float[np.ndarray, "group year"], partitions: Sequence[Partition], limit: int
) -> Bool[np.ndarray, "group year"]:
    """The small levels and, while they are small together, the same next smallest one in every year."""
    hidden = (registered < limit) & ((registered > 0) & (registered < limit)).any(axis=1, keepdims=True)
    for side in sorted((np.array(side) for sides in partitions for side in sides), key=len):
        for level in side[np.argsort(registered[side].sum(axis=1), kind="stable")]:
            together = (registered[side] * hidden[side]).sum(axis=0)
            hidden[level] |= hidden[side].any(axis=0) & (together < limit)
    return hidden


def _yearly_costs(yearly: Yearly) -> Yearly:
    whole, level = np.array(list(_COSTS.values()), float).T
    cost = np.where(np.arange(len(yearly))[:, None, None] == 0, whole, level) * np.where(yearly > 0, 1, 3)
    # Everyone knows that an event which is never recorded is zero, and nobody is back by the second year.
    is_possible = yearly[:1].any(axis=1, keepdims=True) & (np.arange(yearly.shape[1]) > 1)[:, None]
    return np.where((yearly[:1] > 0) | is_possible, cost, np.inf)


def _yearly_sums(
    yearly: Yearly, grid: Int[np.ndarray, "..."], partitions: Sequence[Partition]
) -> Iterator[Sums]:
    for sides in partitions:
        left, right = (grid[list(side)].reshape(len(side), -1).T for side in sides)
        yield left, right
    yield (
        grid[..., _at("registered")].reshape(-1, 1),
        grid[..., _at("signs_of_life", "silent")].reshape(-1, 2),
    )
    balances = [
        # Each has the counts that are added and taken in a year, and the ones carried over from the last.
        (
            _at("registered", "recorded_exits", "recorded_deaths", "struck_off"),
            _at("entries", "recorded_returns"),
            ([], _at("registered")),
        ),
        (
            _at("registered", "unrecorded_returns", "struck_off"),
            _at("present", "unrecorded_exits"),
            (_at("present"), _at("registered")),
        ),
    ]
    for added, taken, carried in balances:
        left, right = (
            np.concatenate([grid[:, 1:, now], grid[:, :-1, before]], axis=-1).reshape(-1, len(now + before))
            for now, before in zip((added, taken), carried, strict=True)
        )
        yield left, right
        if np.isclose(yearly[0, 0, added].sum(), yearly[0, 0, taken].sum()):  # The first year has no stock.
            yield grid[:, 0, added], grid[:, 0, taken]


def _one(added: Sequence[int], taken: Sequence[int]) -> Sums:
    return np.array([added], int), np.array([taken], int)


def _pattern_sums(rows: pd.DataFrame, first_free: int) -> tuple[list[Sums], list[float]]:
    """A register's total is that of its patterns, and of its people among the rare ones, who get a cell."""
    sums, rare = [], []
    for _, year in rows.groupby("time"):
        patterns = year[year["kind"] == "pattern"]
        registers = year.loc[year["kind"] == "register", ["name", "observed", "cell"]]
        for name, observed, cell in registers.to_numpy():
            holding = patterns[[f" + {name} + " in f" + {pattern} + " for pattern in patterns["name"]]]
            parts = list(holding["cell"])
            if _ANY_OTHER in set(patterns["name"]):
                parts.append(first_free + len(rare))
                rare.append(observed - holding["observed"].sum())
            sums.append(_one([cell], parts))
    return sums, rare


def _ties(rows: pd.DataFrame, grid: Int[np.ndarray, "year count"], years: Sequence[int]) -> Iterator[Sums]:
    """The rows of `goodness_of_fit` that repeat a yearly count, but for a few people who are not scored."""
    repeats: Mapping[tuple[str, str], str] = {("event", name): flow for name, flow in EVENTS.items()} | {
        ("pattern", _NO_REGISTER): "silent"
    }
    for time, counts in zip(years, grid, strict=True):
        year = rows[rows["time"] == time]
        for kind, name, cell in year[["kind", "name", "cell"]].to_numpy():
            if (kind, name) in repeats:
                yield _one([cell], counts[_at(repeats[kind, name])].tolist())
        if len(patterns := year.loc[year["kind"] == "pattern", "cell"]):
            yield _one([*patterns, *counts[_at("entries")]], counts[_at("registered")].tolist())
