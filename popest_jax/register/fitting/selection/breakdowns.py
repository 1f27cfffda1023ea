"""The terms by which the levels of a --breakdown may differ."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.special import fdtrc

from popest_jax.formulas.parsing import Factor, as_levels
from popest_jax.register.data.panel import Panel
from popest_jax.register.fitting.selection.terms import Term, is_open, quoted
from popest_jax.register.models.base import Model
from popest_jax.tables import name_key

_FORMULAS = ("emigration", "deregistration", "reimmigration", "registers")
# Few and large levels get coefficients of their own. Any others are shrunk towards each other.
_FEW_LEVELS, _LARGE_LEVEL = 6, 1000
_SAMPLE_PEOPLE = 100_000


def breakdown_terms(panel: Panel, model: Model, factors: Sequence[Factor]) -> tuple[list[Term], list[Term]]:
    """Those with coefficients, and the shrunk ones."""
    every = -(-len(panel.counts) // _SAMPLE_PEOPLE)
    steps, found = panel.take(np.arange(0, len(panel.counts), every)).steps(), ([], [])
    for factor in factors:
        if {*map(name_key, factor.variables)} & {"time", name_key(panel.spec.time or "year")}:
            continue
        values = factor.evaluate(steps.value)
        levels = values if isinstance(values, pd.Categorical) else as_levels(values)
        people = pd.Series(steps.person).groupby(levels.codes).nunique() * every
        if len(people) < 2:
            continue
        text = quoted(factor.label) if factor.label in factor.variables else factor.label
        for name in factor.variables if factor.label not in factor.variables else ():
            text = text.replace(name, quoted(name))
        is_shrunk = len(people) > _FEW_LEVELS or int(people.min()) < _LARGE_LEVEL
        text = f"(1 | {text})" if is_shrunk else text if levels is values else f"C({text})"
        for formula in _FORMULAS:
            # Shrunk effects on the registers cost many times the others, so they must be called for.
            is_idle = (
                is_shrunk
                and formula == "registers"
                and _are_alike(panel, steps.seen["pattern"], steps.person, levels.codes)
            )
            if is_open(panel.spec, model, formula, *factor.variables) and not is_idle:
                found[is_shrunk].append(Term(formula, text))
    return found


def _are_alike(panel: Panel, pattern: np.ndarray, person: np.ndarray, level: np.ndarray) -> bool:
    """An analysis of variance of each register, in each person's first year with a sign of life."""
    rows = np.flatnonzero(pattern)
    rows = rows[np.unique(person[rows], return_index=True)[1]]
    on = pd.DataFrame(pattern[rows, None] >> np.arange(len(panel.spec.registers)) & 1)
    groups = on.groupby(level[rows])
    between = ((groups.transform("mean") - on.mean()) ** 2).sum()
    freedom = groups.ngroups - 1, len(rows) - groups.ngroups
    ratio = (between / freedom[0] / (on.var(ddof=0) * len(rows) - between) * freedom[1]).dropna()
    return not (fdtrc(*freedom, ratio) < 0.01 / on.shape[1]).any()
