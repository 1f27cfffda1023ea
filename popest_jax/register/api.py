"""Fit a register, CJS or multistate model, or apply a fitted one to other data."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import jax

from popest_jax.errors import InputError, WriteError
from popest_jax.files import PathLike, write_text
from popest_jax.inference.workers import open_workers
from popest_jax.options import LEVEL, SEED, check_flag
from popest_jax.register.data.spec import Spec, SpecLike
from popest_jax.register.fitting import pipeline
from popest_jax.register.fitting.captures import pipeline as capture_pipeline
from popest_jax.register.fitting.fitted import ModelLike, as_model, save
from popest_jax.register.fitting.job import Job
from popest_jax.register.models import model_and_spec
from popest_jax.register.models.base import Model
from popest_jax.register.options import CHOSEN_SPEC, Options, Outputs, Profile
from popest_jax.register.solvers.encoding import covariates_of
from popest_jax.register.solvers.problem import Problem, problem_of
from popest_jax.results import Result
from popest_jax.tables import Data, read_table

_READING = ("sheet", "decimal", "encoding", "unused")


def fit(
    data: Data,
    spec: SpecLike | Sequence[SpecLike],
    *,
    model: Model | str | None = None,
    select: str = "auto",
    method: str = "mle",
    interval: str | None = None,
    subsets: int | None = None,
    replicates: int | None = None,
    chains: int | None = None,
    draws: int | None = None,
    starts: int | None = None,
    breakdown: str | Sequence[str] | None = None,
    profile: Profile | Sequence[Profile] | None = None,
    compare: bool = False,
    decode: PathLike | None = None,
    leave_out: PathLike | None = None,
    min_cell: int | None = None,
    round_to: int | None = None,
    save_model: PathLike | None = None,
    scheduler: str | Executor | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    precision: str | None = None,
    seed: int = SEED,
    level: float = LEVEL,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    unused: str | Sequence[str] | None = None,
) -> Result:
    """Fit the model that `spec` describes to person-years or capture histories.

    Args:
        data: a file, a Parquet folder or a data frame.
        spec: a `Spec`, a dict with the same keys, or the path of its TOML form. For capture histories, a
            list of them gives the candidates to compare.
        model: a `Model` of your own, or a built-in's name, in place of the one that the spec names.
        select: "auto" chooses what the spec leaves unsaid, and adds the doubt about that to the intervals.
            "none" fits the spec as it is written.
        method: "mle", or "nuts" with its `chains` and `draws`.
        interval: "blb" (the default from 50,000 people), "bootstrap" (the default below), "wald" or "none".
        subsets: how many, under "blb" (20).
        replicates: resamples for each subset under "blb" (100), or in all under "bootstrap" (500).
        starts: how many starting points to try; by default 4 for each class, and 1 for a plain CJS model.
        breakdown: covariates, or calls such as "bands(age, [36, 61])", by which to split the yearly counts.
        profile: covariate values at which to give every fitted probability.
        compare: also fit the model without false positives, and with one class.
        decode: a .parquet or .csv file for each person's state probabilities and most likely path.
        leave_out: leave out the people whose records break a rule, and list them in this file.
        min_cell: withhold counts below this. `round_to` rounds the others.
        save_model: a JSON file for the fitted model, which `load` and `apply` read.
        scheduler: a Dask scheduler's address, or any `concurrent.futures.Executor`.
        out: a folder for the result and for finished work, from which the same call continues.
        overwrite: replace files that popest did not write, and the work of other data or another spec.
        precision: "float64", or "float32", the default on a TPU.
        seed, level: of the random draws, and of every interval.
        sheet, decimal, encoding, unused: how to read the table; `unused` sets columns aside.

    Returns:
        The coefficients as `estimates`, the counts and probabilities as `tables`, and a `FittedModel` as
        `fitted`.
    """
    given = dict(locals())
    specs: list[Any] = list(spec) if isinstance(spec, list | tuple) else [spec]
    candidates = [model_and_spec(one, model) for one in specs]
    if len({one.is_register for _, one in candidates}) != 1:
        raise InputError("Give one spec, or several that are all for capture histories.")
    steps = _pipeline(candidates[0][1])
    return _run(lambda job: steps.fit(job, candidates), given, steps.TABLES, specs)


def apply(
    data: Data,
    fitted: ModelLike,
    *,
    breakdown: str | Sequence[str] | None = None,
    profile: Profile | Sequence[Profile] | None = None,
    decode: PathLike | None = None,
    leave_out: PathLike | None = None,
    min_cell: int | None = None,
    round_to: int | None = None,
    scheduler: str | Executor | None = None,
    out: PathLike | None = None,
    overwrite: bool = False,
    precision: str | None = None,
    seed: int = SEED,
    level: float = LEVEL,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str | None = None,
    unused: str | Sequence[str] | None = None,
) -> Result:
    """Count and decode other data, such as next year's extract, with a model as it was fitted.

    Args:
        data: whole histories, not only the new year.
        fitted: a result of `fit`, a `FittedModel` or a saved model's path. The options are those of `fit`.

    Returns:
        The tables of `fit`, without estimates.
    """
    given = dict(locals())
    model = as_model(fitted)
    steps = _pipeline(model.spec)
    return _run(partial(steps.apply, fitted=model), given, steps.TABLES, [fitted])


def build(
    data: Data, spec: SpecLike, *, model: Model | str | None = None, plain: bool = False, **reading: Any
) -> Problem:
    """A model, starting parameters and data for use under your own `jit`, `grad`, `vmap` or NumPyro model.

    Args:
        data, spec, model: as for `fit`. The spec is taken as it is written.
        plain: lay the data out for the plain forward recursion, not for the fast path to the same numbers.
        reading: `sheet`, `decimal`, `encoding` and `unused`, as for `fit`.

    Returns:
        The parameters are on the logit scale and in the covariates' own units, like the estimates of `fit`.
    """
    model, spec = model_and_spec(spec, model)
    people = (
        _pipeline(spec)
        .reader(model)(read_table(data, **reading), spec, covariates_of(model, spec), False)
        .people
    )
    return problem_of(people, model, check_flag("plain", plain))


def _pipeline(spec: Spec) -> ModuleType:
    return pipeline if spec.is_register else capture_pipeline


def _run(
    work: Callable[[Job], Result], given: Mapping[str, Any], tables: Sequence[str], inputs: list
) -> Result:
    options, outputs = Options.checked(given), Outputs.checked(given, tables, [given["data"], *inputs])
    with jax.enable_x64(options.precision == "float64"), open_workers(given["scheduler"]) as workers:
        job = Job(given["data"], {name: given[name] for name in _READING}, options, outputs, workers)
        result = work(job)
    writes = [partial(save, result, outputs.save_model)] if outputs.save_model is not None else []
    if outputs.out is not None and "selection" in result.details:
        writes.append(partial(write_text, Path(outputs.out) / CHOSEN_SPEC, result.fitted.spec.to_toml()))
    for write in (*writes, partial(result.write, outputs.out)):
        try:
            write(overwrite=outputs.overwrite)
        except WriteError as error:
            job.failed_writes.append(error)
    for error in job.failed_writes:
        error.result = result
        raise error
    return result
