"""Tests on small tables of counts, with the rules for sparse tables that U-CARE made standard.

Choquet, Lebreton, Gimenez, Reboulet and Pradel (2009), Ecography 32, 1071-1074.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import special

Counts = Float[np.ndarray, "row column"]

# Rows and columns are merged until every cell expects this many animals.
_LEAST_EXPECTED = 2
_EM_STEPS = 5000


class ChiSquare(NamedTuple):
    """A statistic with its degrees of freedom. `z` is its signed root, for a table of two by two."""

    statistic: float = 0.0
    df: int = 0
    z: float = 0.0


def expected_counts(table: Counts) -> Counts:
    """The counts expected if rows and columns are independent."""
    return np.outer(table.sum(axis=1), table.sum(axis=0)) / max(table.sum(), 1)


def independence(table: Counts) -> ChiSquare:
    """Pearson's test; for a sparse two by two, the chi-square that has Fisher's exact p-value.

    `z` is positive when the first cell holds more than expected.
    """
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    if min(table.shape) < 2:
        return ChiSquare()
    expected = expected_counts(table)
    statistic = float(((table - expected) ** 2 / expected).sum())
    if table.shape != (2, 2):
        return ChiSquare(statistic, (table.shape[0] - 1) * (table.shape[1] - 1))
    if expected.min() < _LEAST_EXPECTED:
        statistic = float(special.chdtri(1, _fisher(table)))
    return ChiSquare(statistic, 1, float(np.sign(table[0, 0] - expected[0, 0]) * np.sqrt(statistic)))


def _fisher(table: Counts) -> float:
    """The chance, given the margins, of a table no more likely than this one."""
    (top, bottom), left = table.sum(axis=1), table[:, 0].sum()
    first = np.arange(max(0, left - bottom), min(top, left) + 1)
    cells = np.stack([first, top - first, left - first, bottom - left + first])
    chances = special.softmax(-special.gammaln(cells + 1).sum(axis=0))
    as_rare = chances <= chances[first == table[0, 0]] * (1 + 1e-7)
    return 1.0 if as_rare.all() else max(float(chances[as_rare].sum()), 1e-300)


def pooled_in_order(table: Counts) -> Counts:
    """Merge sparse columns that stand for times: the last two first, and then at the thinner end."""
    while table.shape[1] > 2 and expected_counts(table).min() < _LEAST_EXPECTED:
        table = np.column_stack([table[:, :-2], table[:, -2:].sum(axis=1)])
        if table[:, 0].sum() < table[:, -1].sum():
            table = table[:, ::-1]
    return table


def pooled(table: Counts, bases: int = 0) -> Counts:
    """Merge the row or column of the sparsest cell with the thinnest other. The last `bases` rows stay."""
    fewest = max(bases + 1, 2)
    while True:
        rows, columns = table.shape
        expected = expected_counts(table)[: rows if columns > fewest else rows - bases]
        column, row = np.unravel_index(expected.T.argmin(), expected.T.shape)
        if expected[row, column] >= _LEAST_EXPECTED or max(rows, columns) <= fewest:
            return table
        row_is_fixed = row >= rows - bases or rows <= fewest
        if columns > fewest and (row_is_fixed or table[row].mean() > table[:, column].mean()):
            table = _merged(table.T, int(column), columns).T
        else:
            table = _merged(table, int(row), rows - bases)


def _merged(table: Counts, row: int, among: int) -> Counts:
    other = np.where(np.arange(among) == row, np.inf, table[:among].sum(axis=1)).argmin()
    table = table.copy()
    table[row] += table[other]
    return np.delete(table, other, axis=0)


def mixture(table: Counts, bases: int) -> ChiSquare:
    """Whether each of the first rows is a mixture of the distributions in the last `bases` rows.

    Yantis, Meyer and Smith (1991), Psychological Bulletin 110, 350-374. The mixture is fitted by EM.
    """
    if table.shape[1] <= bases or not table[-bases:].any(axis=1).all():
        return ChiSquare()
    table = pooled(table, bases)
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    mixed, pure = table[:-bases], table[-bases:]
    if not len(mixed) or table.shape[1] <= bases:
        return ChiSquare()
    shares, weights = _by_row(pure + 0.5), np.full((len(mixed), bases), 1 / bases)
    for _ in range(_EM_STEPS):
        before = weights @ shares
        ratio = mixed / np.maximum(before, 1e-300)
        shares, weights = _by_row(pure + shares * (weights.T @ ratio)), _by_row(weights * (ratio @ shares.T))
        if np.abs(weights @ shares - before).max() < 1e-8:
            break
    expected = np.vstack([weights @ shares, shares]) * table.sum(axis=1, keepdims=True)
    statistic = ((table - expected) ** 2 / np.maximum(expected, 1e-300)).sum()
    return ChiSquare(float(statistic), len(mixed) * (table.shape[1] - bases))


def _by_row(table: Counts) -> Counts:
    return table / table.sum(axis=1, keepdims=True)
