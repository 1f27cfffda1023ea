"""The fitted model beside simpler ones: without false positives, and with one class."""

import dataclasses
from collections.abc import Mapping

import pandas as pd

from popest_jax.errors import InputError
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.inference.partitioned import Partitioned
from popest_jax.inference.wald import uncertainty
from popest_jax.inference.workers import Workers
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import People
from popest_jax.register.fitting.decoding import survey
from popest_jax.register.fitting.intervals import count_parameters
from popest_jax.register.fitting.search import default_starts, estimate
from popest_jax.register.report.disclosure import Disclosure
from popest_jax.register.solvers.partitions import prepare
from popest_jax.register.solvers.stretches import weighted_log_likelihood


def reduced_specs(spec: Spec) -> dict[str, Spec]:
    found = {}
    if spec.false_positives:
        formulas = {
            name: text for name, text in spec.formulas.items() if not name.startswith("false_positives")
        }
        found["no false positives"] = dataclasses.replace(spec, false_positives=(), formulas=formulas)
    if spec.classes > 1:
        found["one class"] = dataclasses.replace(spec, classes=1, class_registers=())
    if not found:
        raise InputError("--compare has nothing to take away: the spec has one class and no false positives.")
    return found


def compare_models(
    people: People,
    full: tuple[float, int],
    tables: Mapping[str, pd.DataFrame],
    seed: int,
    workers: Workers,
    checkpoints: Checkpoints,
    disclosure: Disclosure,
) -> dict[str, pd.DataFrame]:
    """`full` is the fitted model's log-likelihood and number of parameters, and `tables` are its tables."""
    rows = [("full", *full, True)]
    yearly = (
        tables["population"][["time", "overcoverage"]].rename(columns={"overcoverage": "full"})
        if "population" in tables
        else None
    )
    for name, spec in reduced_specs(people.spec).items():
        prepared = prepare(people.under(spec), [])
        whole = Partitioned(weighted_log_likelihood, workers.share(prepared.partitions), workers)
        optimum = estimate(
            prepared, whole, default_starts(prepared.structure), seed, checkpoints.within(name), False
        ).optimum
        size = count_parameters(prepared.structure, optimum.params, uncertainty(optimum.information))
        rows.append((name, optimum.value, size, optimum.converged))
        if yearly is not None and optimum.converged:
            tally = survey(prepared, optimum.params, workers).tally
            assert tally is not None
            present = disclosure.publish(tally["present"]).to_numpy()
            yearly[name.replace(" ", "_")] = (1 - present / tables["population"]["registered"]).clip(lower=0)
    models = pd.DataFrame(rows, columns=["model", "log_likelihood", "n_parameters", "converged"])
    models["aic"] = 2 * models["n_parameters"] - 2 * models["log_likelihood"]
    models["delta_aic"] = models["aic"] - models["aic"].min()
    return {"models": models} | ({} if yearly is None else {"overcoverage_by_model": yearly})
