"""What the tests of fit say about a model: which failures it must allow for, and c-hat for the rest."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from popest_jax.formulas.parsing import Factor, level_name
from popest_jax.register.data.captures.histories import NOT_SURVEYED, UNIDENTIFIED, Histories, is_caught
from popest_jax.register.data.covariates import Covariate
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import distinct
from popest_jax.register.fitting.captures import fit_tests
from popest_jax.register.fitting.captures.fit_tests import DETECTS, TRANSIENCE, TRAP_DEPENDENCE
from popest_jax.register.models.base import Model
from popest_jax.register.solvers.partitions import Prepared, prepare
from popest_jax.tables import name_key

# The formula, and the term, that allow for each failure.
CORRECTIONS = {TRANSIENCE: ("survival", "newly_marked"), TRAP_DEPENDENCE: ("detection", "trap_aware")}
# The signed test is the stronger where components are sparse. It gets a smaller share of the false alarms.
_LEVEL, _SIGNED_LEVEL = 0.05, 0.01
# Half of all sound data have a c-hat above 1. This level is lenient, since too narrow is worse than too wide.
_DISPERSION_LEVEL = 0.2
_MOST_GROUPS = 24
_AGES = ("age", "yearssinceentry")


class Diagnosis(NamedTuple):
    """The tests of fit, and what follows from them.

    Attributes:
        failures: transience and trap dependence, where a test shows them.
        c_hat: the statistic over its degrees of freedom, for all other tests; NaN if there is none.
        dispersion: `c_hat` if those tests give some sign that it exceeds 1, and otherwise 1.
        is_coarse: the model has covariates of the animals by which the tests could not be split.
        caveat: why the tests do not judge this model, if they do not.
    """

    tests: pd.DataFrame
    components: pd.DataFrame
    failures: list[str]
    c_hat: float
    dispersion: float
    is_coarse: bool
    caveat: str


def diagnose(animals: Histories, factors: Sequence[Factor], by_state: bool) -> Diagnosis:
    """Run the tests within each group that the covariates in `factors` make, and add them up.

    Args:
        by_state: survival or detection depends on the state.
    """
    seen, caveat = animals.seen, ""
    met = np.unique(seen[seen >= 0])
    if len(met) < len(animals.marks):
        caveat = "they take every state to be observable"
    if (seen == UNIDENTIFIED).any():
        seen, met = np.where(is_caught(seen), 0, seen), np.zeros(1, int)
        caveat = "with unidentified states they have to take all states alike" if by_state else caveat
    seen = np.where(seen >= 0, np.searchsorted(met, seen), -1)
    by, is_coarse = _grouping(animals, factors)
    counts, parts = np.where(animals.lost, -animals.counts, animals.counts), []
    for label, members, surveyed in _groups(animals, by):
        found = fit_tests.components(seen[members][:, surveyed], counts[members], len(met))
        names = np.array([*np.array(animals.marks)[met], ""]) if len(met) > 1 else np.array([""])
        occasion, state = (found[name].to_numpy(int) for name in ("occasion", "state"))
        parts.append(found.assign(group=label, occasion=surveyed[occasion] + 1, state=names[state]))
    components = pd.concat(parts, ignore_index=True).astype({"statistic": float, "df": int, "z": float})
    tests = fit_tests.totals(components)
    tests.insert(1, "detects", tests["test"].map(DETECTS))

    failures = [
        row["detects"] for row in tests.to_dict("records") if _fails(row["detects"], row["p_value"], row["z"])
    ]
    rest = tests[~tests["detects"].isin(failures)]
    c_hat = float(rest["statistic"].sum() / rest["df"].sum()) if rest["df"].sum() else np.nan
    is_dispersed = fit_tests.p_value(rest["statistic"].sum(), rest["df"].sum()) < _DISPERSION_LEVEL
    total = {"test": "all", "detects": "", "statistic": tests["statistic"].sum(), "df": tests["df"].sum()}
    tests = fit_tests.with_p_values(pd.concat([tests, pd.DataFrame([total])], ignore_index=True))
    columns = ["test", "group", "occasion", "state", "statistic", "df", "z"]
    components = components.loc[components["df"] > 0, columns]
    components = fit_tests.with_p_values(components.sort_values("test", kind="stable", ignore_index=True))
    return Diagnosis(tests, components, failures, c_hat, c_hat if is_dispersed else 1.0, is_coarse, caveat)


def _fails(detects: str, p_value: float, z: float) -> bool:
    if detects == TRANSIENCE:  # Transients can only make newly marked animals return less.
        return z > 0 and (p_value < _LEVEL or special.ndtr(-z) < _SIGNED_LEVEL)
    return detects == TRAP_DEPENDENCE and (p_value < _LEVEL or 2 * special.ndtr(-abs(z)) < _SIGNED_LEVEL)


def _grouping(animals: Histories, factors: Sequence[Factor]) -> tuple[dict[str, Covariate], bool]:
    """The categories of animals among the covariates, and whether animals differ in any other."""
    size, found, is_coarse = len(animals.counts), {}, False
    for name in dict.fromkeys(name for factor in factors for name in factor.variables):
        is_coarse |= name_key(name) in _AGES
        covariate = animals.covariates.get(name_key(name))
        if covariate is not None and len(covariate.codes) == size:
            own = covariate._replace(codes=covariate.codes[:, 0])
            is_discrete = covariate.codes.shape[1] == 1 and (
                isinstance(own.values, pd.Index) or len(own.values) <= 2
            )
            groups = (
                len(distinct(size, *(one.codes for one in (*found.values(), own)))[1])
                if is_discrete
                else np.inf
            )
            found |= {name: own} if groups <= _MOST_GROUPS else {}
            is_coarse |= groups > _MOST_GROUPS
    return found, is_coarse


def _groups(animals: Histories, by: Mapping[str, Covariate]) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Each group's name, its histories, and the occasions on which they were looked for."""
    caught = is_caught(animals.seen)
    surveyed = caught.any(axis=0)
    # Animals that were not looked for on different occasions cannot be compared.
    skipped = (animals.seen == NOT_SURVEYED) & surveyed & (np.cumsum(caught, axis=1) > 0)
    group, examples = distinct(
        len(caught), *(one.codes for one in by.values()), *skipped.T[skipped.any(axis=0)]
    )
    order = np.argsort(group, kind="stable")
    for members, row in zip(np.split(order, np.cumsum(np.bincount(group))[:-1]), examples, strict=True):
        values = {name: one.values.tolist()[one.codes[row]] for name, one in by.items()}
        label = ", ".join(f"{name}={level_name(one)}" for name, one in values.items())
        if len(members) > 1 or row == examples[0]:
            yield label, members, np.flatnonzero(surveyed & ~skipped[row])


def is_lacking(failure: str, asked: Prepared) -> bool:
    """Whether the model has the formula for a failure, and its columns do not yet span the term."""
    structure, (name, term) = asked.structure, CORRECTIONS[failure]
    if name not in structure.bases:
        return False
    factors = structure.statement.formulas(structure.spec)[name].factors
    if not {name_key(term), *_AGES} & {name_key(one) for factor in factors for one in factor.variables}:
        return True
    wider = allowing_for([failure], structure.statement, structure.spec)
    names = prepare(asked.people.under(wider), structure.statement, []).structure.names
    return len(names) > len(structure.names)


def allowing_for(failures: Sequence[str], model: Model, spec: Spec) -> Spec:
    """The spec with a term for each failure, where the model has the formula for it."""
    formulas, regressions = dict(spec.formulas), model.regressions()
    for name, term in (CORRECTIONS[failure] for failure in failures):
        if name in regressions:
            written = formulas.get(name, regressions[name].default)
            formulas[name] = f"{written} + {term}".replace("~ 1 + ", "~ ")
    return dataclasses.replace(spec, formulas=formulas)
