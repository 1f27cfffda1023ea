"""The standard tests of fit for capture histories. They need the histories only, and no fitted model.

Each asks whether animals that the model with free probabilities on every occasion takes to be alike have
alike futures. One state: Burnham et al. (1987) and Pradel (1993). Several: Pradel, Wintrebert and Gimenez
(2003), Biometrics 59, 43-53.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int
from scipy import special

from popest_jax.register.fitting.captures.contingency import (
    ChiSquare,
    independence,
    mixture,
    pooled,
    pooled_in_order,
)

TRANSIENCE, TRAP_DEPENDENCE, MEMORY = "transience", "trap dependence", "memory"
# Each test, in the order of reporting, with what its failure points to.
DETECTS = {
    "3.SR": TRANSIENCE,
    "3.SM": "",
    "2.CT": TRAP_DEPENDENCE,
    "2.CL": "",
    "3G.SR": TRANSIENCE,
    "3G.SM": "",
    "WBWA": MEMORY,
    "M.ITEC": TRAP_DEPENDENCE,
    "M.LTEC": "",
}
_SIGNED = ("3.SR", "2.CT", "3G.SR")
_COMPONENT_COLUMNS = ["test", "occasion", "state", *ChiSquare._fields]


class Releases(NamedTuple):
    """One entry for each capture after which an animal was let go. -1 stands for "none"."""

    occasion: Int[np.ndarray, " release"]
    state: Int[np.ndarray, " release"]
    state_before: Int[np.ndarray, " release"]
    next_occasion: Int[np.ndarray, " release"]
    next_state: Int[np.ndarray, " release"]
    count: Float[np.ndarray, " release"]


def releases_of(seen: Int[np.ndarray, "animal occasion"], counts: Float[np.ndarray, " animal"]) -> Releases:
    """`seen` is the state of each capture, and negative otherwise. A negative count is lost at its last."""
    animal, occasion = np.nonzero(seen >= 0)
    state, again = seen[animal, occasion].astype(int), np.append(animal[1:] == animal[:-1], False)
    releases = Releases(
        occasion,
        state,
        np.where(np.roll(again, 1), np.roll(state, 1), -1),
        np.where(again, np.roll(occasion, -1), -1),
        np.where(again, np.roll(state, -1), -1),
        np.abs(counts[animal]),
    )
    return Releases(*(column[again | (counts[animal] > 0)] for column in releases))


def components(
    seen: Int[np.ndarray, "animal occasion"], counts: Float[np.ndarray, " animal"], states: int
) -> pd.DataFrame:
    """Every test's statistic on each occasion and, where it is split by state, in each (else -1).

    Args:
        seen: the state of each capture, from 0, and a negative number where there was none.
        counts: the animals with each history, negative for those lost at their last capture.
        states: how many there are. With one, the tests are 3.SR, 3.SM, 2.CT and 2.CL.
    """
    releases, occasions, rows = releases_of(seen, counts), seen.shape[1], []
    for occasion in range(1, occasions - 1):
        ahead = occasions - occasion - 1
        # Where and when animals are next seen, for those let go now and for those missed now.
        future = (releases.next_occasion - occasion - 1, releases.next_state)
        now, later = releases.occasion == occasion, releases.next_occasion > occasion
        for state in range(states):
            here, past = now & (releases.state == state), releases.state_before + 1
            again = _count(releases, here & later, (past, *future), (states + 1, ahead, states))
            never = _count(releases, here & ~later, (past,), (states + 1,))
            rows += [(name, occasion, state, *found) for name, found in _test_3(again, never)]
        missed, caught = (
            _count(releases, who & later, (releases.state, *future), (states, ahead, states))
            for who in (releases.occasion < occasion, now)
        )
        rows += [(name, occasion, -1, *found) for name, found in _test_2(np.vstack([missed, caught]))]
    return pd.DataFrame(rows, columns=_COMPONENT_COLUMNS)


def _count(
    releases: Releases, chosen: np.ndarray, keys: tuple[np.ndarray, ...], shape: tuple[int, ...]
) -> Float[np.ndarray, "..."]:
    cells = np.ravel_multi_index([key[chosen] for key in keys], shape)
    return np.bincount(cells, releases.count[chosen], np.prod(shape)).reshape(shape).astype(float)


def _test_3(
    again: Float[np.ndarray, "past ahead state"], never: Float[np.ndarray, " past"]
) -> Iterator[tuple[str, ChiSquare]]:
    """Animals caught together: does their past matter? Past 0 is newly marked, and 1 + s last seen in s."""
    states = again.shape[-1]
    fates = np.column_stack([again.sum(axis=(1, 2)), never])
    old_and_new = np.stack([again[1:].sum(axis=0).ravel(), again[0].ravel()])
    # z is positive when newly marked animals are seen again less often than the others.
    returns = independence(np.stack([fates[1:].sum(axis=0), fates[0]]))
    if states == 1:
        yield "3.SR", returns
        yield "3.SM", independence(pooled_in_order(old_and_new))._replace(z=0.0)
        return
    yield "3G.SR", returns
    tables = [old_and_new[::-1], fates[1:], *np.moveaxis(again[1:], -1, 0)]
    parts = [independence(pooled(table)) for table in tables]
    yield "3G.SM", ChiSquare(sum(part.statistic for part in parts), sum(part.df for part in parts))
    yield "WBWA", independence(pooled(again[1:].sum(axis=1)))._replace(z=0.0)


def _test_2(table: Float[np.ndarray, "missed_then_caught ahead state"]) -> Iterator[tuple[str, ChiSquare]]:
    """Animals known to be alive now: does being caught now matter for when they are next seen?"""
    _, ahead, states = table.shape
    if ahead < 2:
        return
    soon, late = np.hstack([table[:, 0], table[:, 1:].sum(axis=1)]), table[:, 1:].reshape(len(table), -1)
    if states == 1:
        # z is negative for trap-happy animals, and positive for trap-shy ones.
        yield "2.CT", independence(soon)
        if ahead > 2:
            yield "2.CL", independence(pooled_in_order(late))._replace(z=0.0)
    else:
        # The state of a missed animal is unknown, so its future is a mixture of those of the caught.
        yield "M.ITEC", mixture(soon, states)
        if ahead > 2:
            yield "M.LTEC", mixture(late, states)


def totals(parts: pd.DataFrame) -> pd.DataFrame:
    """Each test added up over its components, with its p-value and, where it has a direction, `z`."""
    by_test = parts.groupby("test")
    table = by_test[["statistic", "df"]].sum().assign(z=by_test["z"].sum() / np.sqrt(by_test.size()))
    return with_p_values(table.loc[[name for name in DETECTS if name in table.index]].reset_index())


def with_p_values(table: pd.DataFrame) -> pd.DataFrame:
    """A table of tests, with a p-value for each, and `z` only for those that have a direction."""
    return table.assign(
        z=table["z"].where(table["test"].isin(_SIGNED)),
        p_value=p_value(table["statistic"].to_numpy(float), table["df"].to_numpy(float)),
    )


def p_value(statistic: Float[np.ndarray, "*test"], df: Float[np.ndarray, "*test"]) -> np.ndarray:
    """The upper tail of chi-square, and NaN where there is nothing to test."""
    return np.where(df > 0, special.chdtrc(np.maximum(df, 1), statistic), np.nan)
