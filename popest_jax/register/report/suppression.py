"""Choose the cells to withhold, so that the sums which tie tables together give none of them away.

A withheld cell is safe once there is another set of tables that obeys the same sums and agrees with every
published figure, and in which the cell has another value: for a small count, one that is not small. A linear
programme looks for such tables, and withholds the cheapest further cells that they need. This is the method
of Kelly, Golden and Assad (1992), Networks 22, 397-417, taken for many cells at a time.
"""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

if TYPE_CHECKING:
    from scipy.sparse import csc_array

Mask = Bool[np.ndarray, " cell"]
Values = Float[np.ndarray, " cell"]
# One sum a row: the cells that it adds, and those that it takes away, come to a constant.
Sums = tuple[Int[np.ndarray, "sum added"], Int[np.ndarray, "sum taken"]]

# Small tables get one programme for each cell, which withholds least. In large ones half share each.
_CELLS_AT_HALF = 20_000
_FEW = 1 / 8
_MOVED = 1e-6


class Cells(NamedTuple):
    """Every figure that some sum ties to another.

    Attributes:
        goal: the value that a withheld cell must be able to reach.
        least: the lowest value that a reader would think possible for it.
        cost: the loss from withholding it, from 1 upwards; infinite where its value is known anyway.
        worth: the most that is given up, in those costs, to keep it in doubt.
    """

    value: Values
    goal: Values
    least: Values
    cost: Values
    worth: Values


def withhold(cells: Cells, sums: Iterable[Sums], hidden: Mask, spread: Callable[[Mask], Mask]) -> Mask:
    """The cells in `hidden`, and those that would give them away.

    Args:
        spread: adds to a set of withheld cells those that must go with them for reasons other than the sums.
    """
    matrix, rng = _matrix(sums, len(hidden)), np.random.default_rng(0)
    safe, pay = np.isinf(cells.cost) | (cells.goal <= cells.value), False
    is_small = cells.value <= cells.value[cells.goal > cells.value + 1].max(initial=0) + 1
    share = min(len(hidden) / _CELLS_AT_HALF, 1) / 2
    while len(open_ := np.flatnonzero((hidden := spread(hidden)) & ~safe)):
        # Small counts go first, since what puts them in doubt moves the larger cells around them too.
        open_ = open_[is_small[open_]] if is_small[open_].any() else open_
        targets = rng.permutation(open_)[: 1 + int(share * (len(open_) + len(hidden) / 200))]
        pay = pay or len(targets) in (1, len(open_))
        change = _other_tables(cells, matrix, hidden, targets, pay, rng)
        moved = np.abs(change) > _MOVED
        reached = cells.value + change >= cells.goal - _MOVED
        # A cell that is withheld for the sake of others only has to be in doubt.
        safe |= (moved | hidden) & (reached | (np.abs(change) > 0.99) & (cells.goal <= cells.value + 1))
        hidden = hidden | moved
        if pay:  # What has not moved now is fixed by the model, or not worth the price.
            safe[targets] = True
        # Targets compete for the same room, so fewer are tried at a time before any more is withheld.
        if not pay and safe[targets].mean() < 0.3:
            pay, share = share <= _FEW and safe[targets].mean() < 0.2, max(share / 2, min(share, _FEW))
    return hidden


def _matrix(sums: Iterable[Sums], size: int) -> "csc_array":
    from scipy import sparse

    blocks = [sparse.coo_array((0, size))]
    for added, taken in sums:
        places = np.hstack([added, taken])
        signs = np.broadcast_to(np.repeat([1.0, -1.0], [added.shape[1], taken.shape[1]]), places.shape)
        rows = np.broadcast_to(np.arange(len(places))[:, None], places.shape)
        blocks.append(sparse.coo_array((signs.ravel(), (rows.ravel(), places.ravel())), (len(places), size)))
    return sparse.csc_array(sparse.vstack(blocks))


def _other_tables(
    cells: Cells,
    matrix: "csc_array",
    hidden: Mask,
    targets: Int[np.ndarray, " target"],
    pay: bool,
    rng: np.random.Generator,
) -> Values:
    """A change to the cells that keeps every sum, and takes the targets as far towards their goals as it can.

    Only hidden cells change, unless `pay` allows others to, at their cost.
    """
    from scipy import optimize, sparse

    free = np.flatnonzero(np.isfinite(cells.cost) & (hidden | pay))
    price = np.where(hidden, 0.01, cells.cost)[free] * rng.uniform(1, 1.01, len(free))
    room = np.where(np.isin(free, targets), 0, (cells.value - cells.least)[free].clip(min=0))
    reward = cells.worth[targets] * rng.uniform(1, 2, len(targets))
    # The unknowns are each cell's rise, its fall, and the part of each target's rise that earns a reward.
    columns = sparse.hstack([matrix[:, free], -matrix[:, free], matrix[:, targets]])
    most = np.concatenate([np.full(len(free), np.inf), room, (cells.goal - cells.value)[targets]])
    found = optimize.linprog(
        np.concatenate([price, price, -reward]),
        A_eq=columns,
        b_eq=matrix @ np.zeros(len(hidden)),
        bounds=np.column_stack([0 * np.isfinite(most), most]),
    )
    assert found is not None and found.x is not None  # No change at all is always possible.
    rise, fall, rewarded = np.split(found.x, [len(free), 2 * len(free)])
    change = np.zeros(len(hidden))
    change[free] = rise - fall
    change[targets] += rewarded
    return change
