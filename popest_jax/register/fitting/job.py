"""What all fits share, from the table to the coefficients: the steps from which each pipeline is built."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from popest_jax.errors import ConvergenceError, WriteError
from popest_jax.formulas.parsing import Factor
from popest_jax.inference.checkpoints import Checkpoints
from popest_jax.inference.partitioned import Partitioned
from popest_jax.inference.rounds import Optimum
from popest_jax.inference.workers import Workers
from popest_jax.register.data.findings import Reading
from popest_jax.register.data.spec import Spec
from popest_jax.register.fitting.intervals import Inference, infer
from popest_jax.register.fitting.probabilities import profile_values
from popest_jax.register.fitting.search import Maximum, estimate
from popest_jax.register.options import Options, Outputs
from popest_jax.register.report.tables import model_facts
from popest_jax.register.solvers.partitions import Prepared
from popest_jax.results import Estimate, Result, provenance
from popest_jax.tables import Data, Table, read_table, write_table

Reader = Callable[[Table, Spec, list[Factor], bool], Reading]
Settle = Callable[[Prepared, Partitioned, Optimum], Optimum]


class Fit(NamedTuple):
    """One fitted model, before any table. `options` are those that the data settled."""

    prepared: Prepared
    options: Options
    maximum: Maximum
    inference: Inference

    def fields(self) -> dict[str, Any]:
        """What a `Result` holds about the fit itself."""
        sampled = self.inference.posterior
        return {
            "estimates": self.inference.estimates,
            "log_likelihood": self.maximum.optimum.value,
            "n_parameters": self.inference.n_parameters,
            "details": {
                "interval": self.options.interval or "posterior",
                **(sampled.details() if sampled else {}),
            },
            "posterior": sampled.draws() if sampled else {},
        }

    @property
    def is_sound(self) -> bool:
        return self.inference.posterior is None or self.inference.posterior.converged

    def checked(self, result: Result) -> Result:
        return self.inference.posterior.checked(result) if self.inference.posterior else result


@dataclasses.dataclass
class Job:
    """One call of `fit` or `apply`.

    Attributes:
        reading_options: the keywords of `read_table`.
        origin: the provenance, once the data are read.
        failed_writes: errors that wait until the result is made, so that it is not lost.
    """

    data: Data
    reading_options: dict[str, Any]
    options: Options
    outputs: Outputs
    workers: Workers
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)
    failed_writes: list[WriteError] = dataclasses.field(default_factory=list)

    def read(self, reader: Reader, spec: Spec, factors: Sequence[Factor]) -> Reading:
        """The table itself is let go, since a register's text can take more memory than all that follows."""
        table, outputs = read_table(self.data, **self.reading_options), self.outputs
        self.origin = provenance(table, self.options.to_dict() | outputs.to_dict())
        reading = reader(table, spec, [*factors, *outputs.breakdowns], outputs.leave_out is not None)
        if outputs.leave_out is not None:
            write_table(reading.left_out, outputs.leave_out, overwrite=outputs.overwrite, private=True)
        return reading._replace(notes=[*table.notes, *reading.notes])

    def checkpoints(self, spec: object, reading: Reading) -> Checkpoints:
        """The work under --out, which must be for these data and this spec (as JSON)."""
        out, options = self.outputs.out, self.reading_options
        data = [self.origin["input"]["sha256"], options["sheet"], options["decimal"]]
        data += [options[name] for name in ("encoding", "unused") if options[name]]
        folder = None if out is None else Path(out) / "checkpoints"
        settings = [self.options.precision, list(reading.left_out["id"])]
        return Checkpoints(folder, {"data": data, "spec": spec}, settings, self.outputs.overwrite)

    def check_profiles(self, prepared: Prepared) -> None:
        """Meet a bad --profile before the fit, not after it."""
        for given in self.outputs.profiles:
            profile_values(prepared.structure, given)

    def fit(
        self,
        prepared: Prepared,
        checkpoints: Checkpoints,
        dispersion: float = 1.0,
        settle: Settle | None = None,
    ) -> Fit:
        """The estimate and its uncertainty, whose variances are multiplied by `dispersion`.

        Args:
            settle: may exchange the optimum for one that is as good.
        """
        structure, whole = prepared.structure, prepared.on(self.workers)
        options = self.options.for_data(prepared.people, structure)
        checkpoints = checkpoints.under([options.starts, options.seed, options.needs_hessian])
        origin = self.origin | {
            "options": self.origin["options"] | options.to_dict(),
            "spec": structure.spec.to_dict(),
        }
        maximum = estimate(prepared, whole, options, checkpoints)
        if not maximum.optimum.converged:
            raise _not_converged(prepared, maximum, options, origin)
        if settle and maximum.exact and maximum.mode is None:
            maximum = maximum._replace(optimum=settle(prepared, whole, maximum.optimum))
        if maximum.mode is not None:
            prepared = maximum.mode.prepared
            whole = prepared.on(self.workers)
        inference = infer(prepared, whole, maximum, options, checkpoints)
        inference = (
            inference.with_effects(maximum.mode, options.level) if maximum.mode else inference
        ).widened(dispersion)
        if maximum.agreeing_starts == 1 < len(maximum.start_values):
            inference.notes.append(
                f"Only one of {options.starts} starts reached this optimum, so a better one may exist. "
                "Raise --starts."
            )
        inference = inference._replace(model=dataclasses.replace(inference.model, provenance=origin))
        return Fit(prepared, options, maximum, inference)


def _not_converged(
    prepared: Prepared, found: Maximum, options: Options, origin: dict[str, Any]
) -> ConvergenceError:
    structure = prepared.structure
    values = structure.to_user @ found.optimum.params
    result = Result(
        family="register",
        headline="The fit did not converge.",
        model=model_facts(structure),
        estimates={name: Estimate(float(value)) for name, value in zip(structure.names, values, strict=True)},
        level=options.level,
        converged=False,
        log_likelihood=found.optimum.value,
        n_parameters=len(values),
        provenance=origin,
    )
    furthest = structure.names[int(abs(found.optimum.params).argmax())]
    return ConvergenceError(
        f"The fit did not converge; {furthest} had moved furthest. Simplify the formulas, use fewer "
        "classes, or raise --starts.",
        result,
    )
