"""What a spec leaves unsaid: the terms that `--select auto` may add, and the spec that has them all."""

import dataclasses
import itertools
from functools import partial
from typing import NamedTuple

import numpy as np

from popest_jax.formulas.parsing import lagged, parse_formula
from popest_jax.register.data import events as kinds
from popest_jax.register.data.panel import YEARS_ABROAD, Panel
from popest_jax.register.data.spec import Spec
from popest_jax.register.models.base import Model
from popest_jax.register.models.register import LEVELS
from popest_jax.tables import name_key

PAIRS = "pairs"
LAGS = "lags"
CROSS_LAGS = "lags across registers"
ARRIVALS = "first year"
UNLINKED = "never linked"
SILENCE, SPELLS, SPREAD = "silence", "quiet spells", "spread by lags"
NEEDS = {CROSS_LAGS: LAGS, SPREAD: LAGS, SPELLS: SILENCE}
# Every profile of lags has its own sum over the patterns of the paired registers.
_MOST_PAIRED, _MOST_PAIRED_WITH_LAGS = 10, 12
_MOST_CROSSED, _MOST_YEARS = 8, 20


class Term(NamedTuple):
    """Text to add to the formula of that name."""

    formula: str
    text: str


def quoted(name: str) -> str:
    """A column's name as a formula must write it."""
    return name if name.isidentifier() else f"`{name}`"


def _variables(spec: Spec, formula: str) -> list[str]:
    written = parse_formula(spec.formulas.get(formula, "~ 1"), shrunk=True)
    return [name for one in (*written.factors, *written.groups) for name in one.variables]


def is_open(spec: Spec, model: Model, formula: str, *variables: str) -> bool:
    """Whether a formula says nothing about these variables. One written `~ 1` says that none matters."""
    used = {"lag" if lagged(name) else name_key(name) for name in _variables(spec, formula)}
    is_constant = formula in spec.formulas and not used
    return formula in model.regressions() and not is_constant and used.isdisjoint(map(name_key, variables))


def open_terms(panel: Panel, model: Model) -> dict[str, Term]:
    """The terms that the spec leaves unsaid."""
    spec, times = panel.spec, panel.times
    year = quoted(spec.time or "year")
    step = -(-len(times) // 10)
    by_year = f"C({year})" if len(times) <= _MOST_YEARS else f"bands({year}, {list(times[step:-1:step])})"
    paired = len(np.unique(spec.pair_positions()))
    every_lag = " + ".join(f"lag({quoted(name)})" for name in spec.registers)
    is_free = partial(is_open, spec, model)

    found = {}
    if is_free("registers", "newly_listed"):
        found[ARRIVALS] = Term("registers", "newly_listed")
    if is_free("registers", "lag") and paired <= _MOST_PAIRED_WITH_LAGS:
        found[LAGS] = Term("registers", "lag(register)")
        if (
            "spread" not in spec.formulas
            and ARRIVALS in found
            and (spec.classes != 1 or spec.heterogeneity not in (None, "none"))
        ):
            found[SPREAD] = Term("spread", "0 + lag(register) + newly_listed")
        if 1 < len(spec.registers) <= _MOST_CROSSED:
            found[CROSS_LAGS] = Term("registers", every_lag)
    for formula in ("emigration", "deregistration", "reimmigration", "registers"):
        if is_free(formula, "time", spec.time or "year") and (formula != "registers" or _may_drift(panel)):
            found[f"years in {formula}"] = Term(formula, by_year)
    if is_free("emigration", "years_since_entry"):
        found["length of stay"] = Term("emigration", "bands(years_since_entry, [1, 3, 6])")
    if is_free("reimmigration", YEARS_ABROAD) and len(times) > 3:
        found["years abroad"] = Term("reimmigration", f"bands({YEARS_ABROAD}, [2, 4])")
    if "silence" not in spec.formulas and len(spec.registers) > 1:
        found |= {SILENCE: Term("silence", "1"), SPELLS: Term("silence", "bands(years_silent, [1, 2])")}
    return found


def _may_drift(panel: Panel) -> bool:
    """Whether the registers' yearly shares, among those with a sign of life, differ by half of what BIC asks.

    Years multiply the profiles of lags, so they are too costly to offer in vain.
    """
    rows = np.flatnonzero((panel.kind == kinds.LISTED) & (panel.pattern != 0))
    time, statistic = panel.time[rows], 0.0
    sizes = np.bincount(time)
    for bit in range(len(panel.spec.registers)):
        on = np.bincount(time, panel.pattern[rows] >> bit & 1)
        share = on.sum() / max(len(rows), 1)
        statistic += ((on - share * sizes) ** 2 / np.maximum(share * (1 - share) * sizes, 1)).sum()
    freedom = len(panel.spec.registers) * (np.count_nonzero(sizes) - 1)
    return len(panel.spec.registers) == 1 or statistic > freedom * np.log(len(panel.counts)) / 2


def with_terms(spec: Spec, terms: list[Term]) -> Spec:
    """The spec with these terms added to its formulas."""
    formulas = dict(spec.formulas)
    for formula, text in terms:
        written = formulas.get(formula, "~ 1")
        formulas[formula] = f"~ {text}" if written.strip("~ ") == "1" else f"{written} + {text}"
    return dataclasses.replace(spec, formulas=formulas)


def has_lags(spec: Spec) -> bool:
    """Whether the registers depend on last year's."""
    return any(lagged(name) for name in _variables(spec, "registers"))


def returner_terms(spec: Spec) -> list[Term]:
    """Under lags, someone who is just back would go on as if quiet. Recorded returns show how they do.

    The term is added after the search, through which it would be too costly to carry.
    """
    is_wanted = has_lags(spec) and "reimmigration" in spec.events and "returning" not in spec.formulas
    return [Term("returning", "1")] * is_wanted


def widest_spec(panel: Panel, terms: dict[str, Term]) -> Spec:
    """The panel's spec with all these terms, and with the most general choice for each key left unsaid."""
    spec, keys = panel.spec, {}
    if spec.pairs is None and len(spec.registers) > 1:
        on = panel.pattern[kinds.is_listed(panel.kind)]
        counts = [np.count_nonzero(on >> bit & 1) for bit in range(len(spec.registers))]
        common = [
            spec.registers[place] for place in sorted(np.argsort(counts, kind="stable")[-_MOST_PAIRED:])
        ]
        keys["pairs"] = (
            "all"
            if len(common) == len(counts)
            else [f"{a}:{b}" for a, b in itertools.combinations(common, 2)]
        )
    if spec.classes is None and spec.heterogeneity is None:
        keys["classes"] = len(LEVELS)
    if spec.never_linked is None:
        keys["never_linked"] = True
    # The year of arrival tells most about a person's class, but the formula must have a value in it.
    factors = parse_formula(spec.formulas.get("registers", "~ 1"), shrunk=True).factors
    of_stay = any(
        not one.cuts and name_key("years_since_entry") in map(name_key, one.variables) for one in factors
    )
    if spec.score_arrivals is None and panel.has_arrival_records and ARRIVALS in terms and not of_stay:
        keys["score_arrivals"] = True
    return with_terms(
        dataclasses.replace(spec, **keys),
        [term for name, term in terms.items() if name != LAGS or CROSS_LAGS not in terms],
    )
