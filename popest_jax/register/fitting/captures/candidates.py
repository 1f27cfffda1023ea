"""Several models for the same histories: their ranks by AICc or QAICc, and their averaged probabilities.

Burnham and Anderson (2002), Model Selection and Multimodel Inference, sections 2.5 and 4.3.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from popest_jax.errors import InputError, unknown
from popest_jax.inference.wald import normal_quantile
from popest_jax.register.data.captures.histories import Histories, is_caught
from popest_jax.register.data.captures.keys import CaptureKeys
from popest_jax.register.data.spec import Spec
from popest_jax.register.fitting import probabilities
from popest_jax.register.fitting.fitted import FittedModel
from popest_jax.register.fitting.job import Fit
from popest_jax.register.models import model_and_spec
from popest_jax.register.models.base import Model
from popest_jax.register.solvers.encoding import covariates_of, is_by_state
from popest_jax.tables import name_key

MAX_CANDIDATES = 256
_MOST_ROWS = 200
# A probability has no average if the models that cannot estimate it hold more than this weight.
_NEGLIGIBLE = 0.05
_OF_THE_DATA = ("id", "time", "birth_time", *(set(CaptureKeys.__annotations__) - {"fixed", "candidates"}))

Candidate = tuple[Model, Spec]


def expand(given: Sequence[Candidate]) -> dict[str, Candidate]:
    """Every combination of the formulas under [candidates], for each spec, named by how they differ."""
    found: list[Candidate] = []
    for model, spec in given:
        for key in _OF_THE_DATA:
            if getattr(spec, key) != getattr(given[0][1], key):
                raise InputError(
                    f"Candidates must read the data alike, and these differ in {key}. Make it the same."
                )
        if getattr(model, "notation", None) != getattr(given[0][0], "notation", None):
            raise InputError(
                "Candidates must read the histories alike, and these models do not. Fit them apart."
            )
        if len(found) + math.prod(map(len, spec.candidates.values())) > MAX_CANDIDATES:
            raise InputError(f"There are more than {MAX_CANDIDATES} candidates. List fewer formulas.")
        for texts in itertools.product(*spec.candidates.values()):
            formulas = {**spec.formulas, **dict(zip(spec.candidates, texts, strict=True))}
            found.append(model_and_spec(dataclasses.replace(spec, formulas=formulas, candidates={}), model))
    words = [
        {"model": spec.model, "classes": spec.classes, "fixed": spec.fixed or "nothing"}
        | {name: spec.formulas.get(name, one.default) for name, one in model.regressions().items()}
        for model, spec in found
    ]
    keys = dict.fromkeys(key for one in words for key in one)
    differing = [key for key in keys if len({str(one.get(key)) for one in words}) > 1]
    names = [", ".join(f"{key} {one[key]}" for key in differing if key in one) for one in words]
    return dict(zip(names, found, strict=True))


def ranking(fits: Mapping[str, Fit | None], animals: Histories, c_hat: float) -> pd.DataFrame:
    """The candidates, best first. As in MARK, the sample is the releases that could be followed up."""
    last = animals.release + animals.lengths - 1
    is_followed = is_caught(animals.seen) & (np.arange(len(animals.times)) < last[:, None])
    size = animals.counts @ is_followed.sum(axis=1)
    rows = [
        (name, fit.maximum.optimum.value, fit.inference.n_parameters, True)
        if fit
        else (name, np.nan, np.nan, False)
        for name, fit in fits.items()
    ]
    table = pd.DataFrame(rows, columns=["model", "log_likelihood", "n_parameters", "converged"])
    name, count = "aicc" if c_hat == 1 else "qaicc", table["n_parameters"]
    spare = (size - count - 1).where(size - count > 1, 0)
    table[name] = -2 * table["log_likelihood"] / c_hat + 2 * count + 2 * count * (count + 1) / spare
    if not np.isfinite(table[name]).any():
        raise InputError(
            f"The {size:,.0f} releases are too few to compare these models. Give them fewer parameters."
        )
    table[f"delta_{name}"] = table[name] - table[name].min()
    odds = np.exp(-table[f"delta_{name}"] / 2)
    return table.assign(weight=odds / odds.sum()).sort_values(name, kind="stable", ignore_index=True)


def own_profiles(fitted: Candidate, profiles: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The profiles without the covariates that this model does not read."""
    needed = {name_key(name) for factor in covariates_of(*fitted) for name in factor.variables}
    return [{name: value for name, value in given.items() if name_key(name) in needed} for given in profiles]


def check_profiles(candidates: Sequence[Candidate], profiles: Sequence[Mapping[str, Any]]) -> None:
    """Refuse a --profile with a covariate that no candidate reads."""
    known = {
        name_key(name): name
        for one in candidates
        for factor in covariates_of(*one)
        for name in factor.variables
    }
    for name in (name for given in profiles for name in given if name_key(name) not in known):
        raise unknown("covariate", name, known.values(), "--profile")


def averaged(
    models: Sequence[FittedModel],
    weights: Sequence[float],
    animals: Histories,
    profiles: Sequence[Mapping[str, Any]],
    level: float,
) -> pd.DataFrame:
    """Each probability, at the covariates in the data and at the profiles, with the doubt about the model."""
    wanted, frames = _examples(models, animals), []
    for model in models:
        found = [probabilities.table_at(model, wanted, level)]
        for given, own in zip(
            profiles, own_profiles((model.structure.statement, model.spec), profiles), strict=True
        ):
            label = ", ".join(f"{name}={value}" for name, value in given.items())
            found.append(probabilities.predict(model, own, level=level).assign(profile=label))
        frames.append(
            pd.concat(found).drop_duplicates(["probability", "profile"]).set_index(["probability", "profile"])
        )
    # A model that does not tell the states apart speaks for each of them.
    states = "|".join(map(re.escape, animals.marks))
    general = {
        key: (re.sub(rf"/({states})(?=$|\[)", "", key[0]), key[1]) for frame in frames for key in frame.index
    }
    refined = {whole for key, whole in general.items() if key != whole}
    keys = [key for key in general if key not in refined]
    figures = np.stack(
        [
            frame.reindex([key if key in frame.index else general[key] for key in keys]).to_numpy(float)
            for frame in frames
        ]
    )
    estimate, lower, upper = np.moveaxis(figures, -1, 0)
    reach, share = normal_quantile(level), np.array(weights)[:, None] * ~np.isnan(estimate)
    with np.errstate(all="ignore"):
        logit_error = (special.logit(upper) - special.logit(lower)) / (2 * reach)
        error = np.nan_to_num(logit_error * estimate * (1 - estimate), posinf=0)
        total = share.sum(axis=0)
        share = np.where(total >= (1 - _NEGLIGIBLE) * sum(weights), share / total, np.nan)
        mean = (share * np.nan_to_num(estimate)).sum(axis=0)
        error = np.sqrt((share * np.nan_to_num(error**2 + (estimate - mean) ** 2)).sum(axis=0))
        limits = special.expit(special.logit(mean) + np.outer([-1, 1], reach * error / (mean * (1 - mean))))
    limits[:, np.isnan(lower).all(axis=0)] = np.nan
    table = pd.DataFrame(keys, columns=["probability", "profile"])
    return table.assign(estimate=mean, lower=limits[0], upper=limits[1], standard_error=error)


def _examples(models: Sequence[FittedModel], animals: Histories) -> probabilities.Labelled:
    """For each formula that all models have, the combinations of all their factors, unless they are many."""
    structures, found = [model.structure for model in models], {}
    steps = [animals.under(one.spec).steps() for one in structures]
    for name, regression in structures[0].regressions.items():
        if all(name in one.regressions for one in structures):
            factors = [one for own in structures for one in own.statement.formulas(own.spec)[name].factors]
            factors = [one for one in factors if not is_by_state(regression, one)]
            profiles = steps[0].profiles(factors, year_before=regression.of == "transition")
            borne = [one.regressions[name].bears_on(own) for one, own in zip(structures, steps, strict=True)]
            used = np.unique(profiles.of_step[np.all(borne, axis=0)])
            frame = pd.DataFrame(
                {label: one[used] for label, one in profiles.values.items()}, range(len(used))
            )
            if 0 < len(used) <= _MOST_ROWS and (frame.select_dtypes(float).nunique() <= 30).all():
                used = used[frame.sort_values(list(frame.columns)).index]
                values = {label: one[used] for label, one in profiles.values.items()}
                found[name] = values, probabilities.profile_labels(values)
    return found
