"""The fitted model beside simpler ones: without false positives, and with one class."""

import dataclasses
from collections.abc import Mapping

import pandas as pd

from popest_jax.errors import InputError
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.inference.wald import uncertainty
from popest_jax.register.data.spec import Spec
from popest_jax.register.fitting import counts
from popest_jax.register.fitting.intervals import count_parameters
from popest_jax.register.fitting.job import Fit, Job
from popest_jax.register.fitting.search import estimate
from popest_jax.register.solvers.partitions import prepare


def reduced_specs(spec: Spec, required: bool = True) -> dict[str, Spec]:
    """The simpler specs that --compare fits, by name. With `required`, to have none is an error."""
    found = {}
    if spec.false_positives:
        formulas = {
            name: text for name, text in spec.formulas.items() if not name.startswith("false_positives")
        }
        found["no false positives"] = dataclasses.replace(spec, false_positives=(), formulas=formulas)
    if spec.class_count > 1 or spec.heterogeneity not in (None, "none"):
        formulas = {name: text for name, text in spec.formulas.items() if name != "spread"}
        alike = {"classes": 1, "class_registers": (), "class_starts": (), "heterogeneity": None}
        found["one class"] = dataclasses.replace(spec, formulas=formulas, **alike)
    if required and not found:
        raise InputError("--compare has nothing to take away: the spec has one class and no false positives.")
    return found


def compare_models(
    job: Job,
    full: Fit,
    specs: Mapping[str, Spec],
    checkpoints: Checkpoints,
    population: pd.DataFrame | None = None,
) -> dict[str, pd.DataFrame]:
    """`population` is the fitted model's table of that name, if it has one."""
    if not specs:
        return {}
    rows = [("full", full.maximum.optimum.value, full.inference.n_parameters, True)]
    yearly = (
        None
        if population is None
        else pd.DataFrame({"time": population["time"], "full": population["overcoverage"]})
    )
    options = dataclasses.replace(job.options, interval="none", starts=None)
    for name, spec in specs.items():
        prepared = prepare(full.prepared.people.under(spec), full.prepared.structure.statement, [])
        optimum = estimate(prepared, prepared.on(job.workers), options, checkpoints.within(name)).optimum
        size = count_parameters(prepared.structure, optimum.params, uncertainty(optimum.information))
        rows.append((name, optimum.value, size, optimum.converged))
        if yearly is not None and population is not None and optimum.converged:
            tally = counts.totals(prepared, optimum.params, job).tally.xs(0, level="breakdown")
            present = tally["present"].to_numpy()
            yearly[name.replace(" ", "_")] = (1 - present / population["registered"]).clip(lower=0)
    models = pd.DataFrame(rows, columns=["model", "log_likelihood", "n_parameters", "converged"])
    models["aic"] = 2 * models["n_parameters"] - 2 * models["log_likelihood"]
    models["delta_aic"] = models["aic"] - models["aic"].min()
    return {"models": models} | ({} if yearly is None else {"overcoverage_by_model": yearly})
