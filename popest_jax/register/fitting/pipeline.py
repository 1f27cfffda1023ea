"""One fit, from prepared data to its result."""

import dataclasses

import numpy as np

from popest_jax.errors import ConvergenceError, EstimationError
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.inference.partitioned import Partitioned
from popest_jax.inference.workers import Workers
from popest_jax.register.data.findings import Reading
from popest_jax.register.fitting.comparison import compare_models
from popest_jax.register.fitting.intervals import infer
from popest_jax.register.fitting.search import Found, estimate
from popest_jax.register.options import Plan
from popest_jax.register.report import notes as wording
from popest_jax.register.report import outputs
from popest_jax.register.solvers.partitions import Prepared
from popest_jax.register.solvers.stretches import weighted_log_likelihood
from popest_jax.results import Estimate, Result


def run(
    prepared: Prepared,
    reading: Reading,
    plan: Plan,
    wanted: outputs.Wanted,
    compare: bool,
    workers: Workers,
    store: Checkpoints,
    origin: dict[str, object],
) -> Result:
    assert plan.starts
    whole = Partitioned(weighted_log_likelihood, workers.share(prepared.partitions), workers)
    found = estimate(prepared, whole, plan.starts, plan.seed, store, exact=plan.needs_hessian)
    if not found.optimum.converged:
        raise _not_converged(prepared, found, plan, reading.notes, origin)
    inference = infer(prepared, whole, found, plan, store)
    model = dataclasses.replace(inference.model, provenance=origin)
    sampled = inference.posterior
    if sampled is not None and not sampled.converged:
        wanted = dataclasses.replace(wanted, decode=None)
    try:
        tables, notes, _ = outputs.tabulate(prepared, reading, model, wanted, plan.level, plan.seed, workers)
    except EstimationError as error:
        raise EstimationError(" ".join([str(error), *inference.notes[:1]])) from error
    if compare:
        full = (found.optimum.value, inference.n_parameters)
        tables |= compare_models(prepared.people, full, tables, plan.seed, workers, store, wanted.disclosure)
    if found.agreeing_starts == 1 < plan.starts:
        notes.insert(
            0,
            f"Only one of {plan.starts} starts reached this optimum, so a better one may exist. Raise "
            "--starts.",
        )
    result = outputs.assemble(
        model,
        tables,
        inference.estimates,
        plan.level,
        log_likelihood=found.optimum.value,
        n_parameters=inference.n_parameters,
        notes=[*inference.notes, *notes, *reading.notes],
        details={"interval": plan.interval or "posterior", **(sampled.details() if sampled else {})},
        posterior=sampled.draws() if sampled else {},
    )
    return sampled.checked(result) if sampled else result


def _not_converged(
    prepared: Prepared, found: Found, plan: Plan, notes: list[str], origin: dict[str, object]
) -> ConvergenceError:
    structure = prepared.structure
    values = structure.to_user @ found.optimum.params
    result = Result(
        family="register",
        headline="The fit did not converge.",
        model=wording.model_facts(structure.spec),
        estimates={name: Estimate(float(value)) for name, value in zip(structure.names, values, strict=True)},
        level=plan.level,
        converged=False,
        log_likelihood=found.optimum.value,
        n_parameters=len(values),
        notes=notes,
        provenance=origin,
    )
    furthest = structure.names[int(np.abs(found.optimum.params).argmax())]
    return ConvergenceError(
        f"The fit did not converge; {furthest} had moved furthest. Simplify the formulas, use fewer "
        "classes, or raise --starts.",
        result,
    )
