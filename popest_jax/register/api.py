"""Fit a register, CJS or multistate model, or apply a fitted one to other data."""

import dataclasses
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

import jax

from popest_jax.errors import InputError
from popest_jax.files import PathLike, check_folder
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.inference.workers import open_workers
from popest_jax.options import LEVEL, SEED, check_level, check_seed
from popest_jax.register.data.findings import Reading
from popest_jax.register.data.panel import Panel
from popest_jax.register.data.spec import SpecLike, as_spec
from popest_jax.register.data.steps import People
from popest_jax.register.fitting.comparison import reduced_specs
from popest_jax.register.fitting.fitted import FittedModel, ModelLike, as_model, save
from popest_jax.register.fitting.pipeline import run
from popest_jax.register.fitting.probabilities import Profile
from popest_jax.register.options import Plan, check_outputs, check_precision
from popest_jax.register.report import outputs
from popest_jax.register.report.disclosure import Disclosure
from popest_jax.register.solvers.partitions import prepare
from popest_jax.results import Result, provenance
from popest_jax.tables import Data, read_table


def fit(
    data: Data,
    spec: SpecLike,
    *,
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
) -> Result:
    """Fit the model that `spec` describes to person-years or capture histories.

    Args:
        spec: a `Spec`, a dict with the same keys, or the path of its TOML form.
        interval: "blb" (the default from 50,000 people), "bootstrap" (the default below), "wald" or "none".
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
        out: a folder for the result and for finished work, from which the same call continues. `overwrite`
            lets it replace the work of other data or another spec.
        precision: "float64", or "float32", the default on a TPU.
    """
    check_folder(out)
    check_outputs([data, spec], {"--decode": decode, "--leave-out": leave_out, "--save-model": save_model})
    spec, precision = as_spec(spec), check_precision(precision)
    plan = Plan(
        method=method, interval=interval, subsets=subsets, replicates=replicates, chains=chains, draws=draws,
        starts=starts, seed=seed, level=level,
    ).checked()  # fmt: skip
    wanted = outputs.wanted_outputs(
        spec, breakdown, profile, decode, leave_out, Disclosure(min_cell, round_to)
    )
    if compare:
        reduced_specs(spec)
    if overwrite and out is None:
        raise InputError("--overwrite applies only with --out. Leave it out.")
    with jax.enable_x64(precision == "float64"), open_workers(scheduler) as workers:
        table = read_table(data, sheet=sheet, decimal=decimal)
        subject = {"data": [table.digest, sheet, decimal], "spec": spec.to_dict()}
        origin, reading = provenance(table, {}), outputs.read(table, spec, wanted)
        del table  # A register's text can take more memory than all that follows.
        prepared = prepare(reading.people, reading.notes)
        outputs.check_early(prepared, wanted)
        plan = plan.for_data(prepared.people, prepared.structure)
        settings = [plan.starts, plan.seed, plan.needs_hessian, precision, list(reading.left_out["id"])]
        store = Checkpoints(None if out is None else Path(out) / "checkpoints", subject, settings, overwrite)
        options = plan.to_dict() | wanted.to_dict() | {"compare": compare, "precision": precision}
        origin |= {"options": options, "spec": spec.to_dict()}
        result = run(prepared, reading, plan, wanted, compare, workers, store, origin)
    if save_model is not None:
        save(result, save_model)
    return result.write(out)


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
    precision: str | None = None,
    seed: int = SEED,
    level: float = LEVEL,
    sheet: str | None = None,
    decimal: str | None = None,
) -> Result:
    """Count and decode other data, such as next year's extract, with a model as it was fitted.

    `fitted` is a result of `fit`, a `FittedModel` or a saved model's path. The options are those of `fit`.
    """
    check_folder(out)
    check_outputs([data, fitted], {"--decode": decode, "--leave-out": leave_out})
    fitted, precision = as_model(fitted), check_precision(precision)
    seed, level = check_seed(seed), check_level(level)
    wanted = outputs.wanted_outputs(
        fitted.spec, breakdown, profile, decode, leave_out, Disclosure(min_cell, round_to)
    )
    with jax.enable_x64(precision == "float64"), open_workers(scheduler) as workers:
        table = read_table(data, sheet=sheet, decimal=decimal)
        origin = provenance(table, {"seed": seed, "level": level, "precision": precision} | wanted.to_dict())
        reading = outputs.read(table, fitted.spec, wanted)
        del table
        prepared = prepare(_as_fitted(reading, fitted), reading.notes, fitted.structure)
        outputs.check_early(prepared, wanted)
        tables, notes, value = outputs.tabulate(prepared, reading, fitted, wanted, level, seed, workers)
    notes = ["The model was applied as it was fitted, not fitted to these data.", *notes, *reading.notes]
    origin["fitted_to"] = fitted.provenance.get("input")
    result = outputs.assemble(fitted, tables, {}, level, log_likelihood=value, notes=notes, provenance=origin)
    return result.write(out)


def _as_fitted(reading: Reading, fitted: FittedModel) -> People:
    """The people, unless they hold something to which the model gives no probability."""
    people, structure = reading.people, fitted.structure
    if people.states != structure.states:
        raise InputError(
            f"The model has the states {', '.join(structure.states)}, and these data "
            f"{', '.join(people.states)}."
        )
    if not isinstance(people, Panel):
        return people
    if people.removes_at_once and not structure.removes_at_once:
        raise InputError(
            "These data have removals in the year after a sure sign of life, which the model never met. "
            "Fit it again."
        )
    return dataclasses.replace(people, removes_at_once=structure.removes_at_once)
