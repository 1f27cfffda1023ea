"""The register family beside dynamax and R's `marked`."""

import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from benchmarks.harness import POPEST, Comparison, Skipped, Timing, run_r, time_call, time_command
from benchmarks.register_scale import PEOPLE, prepared_at_truth, run_command
from popest_jax import register
from popest_jax.inference.partitioned import Partitioned
from popest_jax.inference.workers import open_workers
from popest_jax.register.data.steps import distinct
from popest_jax.register.solvers.encoding import encode, piece_of, with_design
from popest_jax.register.solvers.lanes import move_cells
from popest_jax.register.solvers.partitions import Prepared
from popest_jax.register.solvers.stretches import CERTAIN, IMPOSSIBLE, weighted_log_likelihood

PEER_PEOPLE = 50_000
ALLOWED_GRADIENTS = 20

_MARKED = """
data <- read.csv(commandArgs(TRUE)[1], colClasses = c(ch = "character"))
seconds <- system.time(invisible(capture.output(suppressMessages(
  fit <- crm(data, model.parameters = list(Phi = list(formula = ~x), p = list(formula = ~1)), hessian = TRUE)
))))[["elapsed"]]
cat("\\n", format(c(seconds, fit$results$neg2lnl, coef(fit)$se), digits = 12))
"""


class _Baseline(NamedTuple):
    timing: Timing
    agreement: str


def _time_ours(prepared: Prepared, params: np.ndarray) -> tuple[Timing, tuple[float, np.ndarray]]:
    with open_workers() as workers:
        whole = Partitioned(weighted_log_likelihood, workers.share(prepared.partitions), workers)
        return time_call(lambda: whole.value_and_gradient(params), seconds=3)


@functools.cache
def _dynamax_gradient() -> _Baseline:
    """`hmm_filter` on the same tables, for people padded to all years; timed on a part and scaled up."""
    try:
        from dynamax.hidden_markov_model import hmm_filter
    except ImportError as error:
        raise Skipped("dynamax is not installed") from error

    prepared, params = prepared_at_truth(PEER_PEOPLE)
    people, model = prepared.people, prepared.structure.model
    encoded = encode(people)
    steps, cells, profile = encoded.steps, encoded.cells, encoded.moving.of_step
    design = with_design(piece_of(people, encoded), prepared.structure).design
    move, examples = distinct(len(steps), profile, steps.kind)
    # One more record of each kind leaves the state alone, and pads the histories.
    moves = [
        *move_cells(cells, cells.move[steps.kind[examples]], profile[examples]),
        np.where(np.eye(3), CERTAIN, IMPOSSIBLE),
    ]
    possible = np.where(
        (steps.state[:, None] < 0) | (steps.state[:, None] == np.arange(3)), cells.show, IMPOSSIBLE
    )
    show, examples = distinct(len(steps), *(possible - possible.min()).T)
    shows = [*possible[examples], np.full(3, CERTAIN)]
    place = steps.person, steps.time - steps.time[steps.first][steps.person]
    move_of = np.full((PEER_PEOPLE, len(people.times) + 1), len(moves) - 1)
    show_of = np.full((PEER_PEOPLE, len(people.times)), len(shows) - 1)
    move_of[place], show_of[place] = move, show

    def log_likelihood(
        params: jax.Array,
        design: dict,
        moves: jax.Array,
        shows: jax.Array,
        move_of: jax.Array,
        show_of: jax.Array,
    ) -> jax.Array:
        tables = model.tables(params, design)
        matrices = jnp.exp(tables.moves[moves])

        def one(emissions: jax.Array, move: jax.Array, show: jax.Array) -> jax.Array:
            return hmm_filter(matrices[move[0], 0], matrices[move[1:]], emissions[show]).marginal_loglik

        by_class = jax.vmap(jax.vmap(one, (2, None, None)), (None, 0, 0))(
            tables.shows[shows], move_of, show_of
        )
        return jax.nn.logsumexp(tables.classes + by_class, axis=1).sum()

    arguments = jax.device_put((params, design, np.array(moves), np.array(shows), move_of, show_of))
    peer = jax.jit(jax.value_and_grad(log_likelihood))
    timing, (value, slope) = time_call(lambda: peer(*arguments), seconds=3)
    ours = _time_ours(prepared, params)[1]
    error = max(abs(ours[0] / float(value) - 1), np.abs(ours[1] - slope).max() / np.abs(slope).max())
    assert error < 1e-8, error
    return _Baseline(
        Timing(timing.run * PEOPLE / PEER_PEOPLE, timing.compile), f"value and gradient to {error:.0e}"
    )


def gradient() -> Iterator[Comparison]:
    baseline = _dynamax_gradient()
    ours = _time_ours(*prepared_at_truth(PEOPLE))[0]
    yield Comparison(
        "register gradient, 722,000 people", "dynamax", ours, baseline.timing, 15, baseline.agreement
    )


def whole_command() -> Iterator[Comparison]:
    allowed = Timing(ALLOWED_GRADIENTS * _dynamax_gradient().timing.run)
    (cold, warm), error = run_command(PEOPLE, "csv", 2)
    ours = Timing(warm.seconds, max(cold.seconds - warm.seconds, 0), cold.peak_bytes)
    job = "register command: read, fit, 20 x 100 BLB, decode"
    yield Comparison(
        job,
        f"{ALLOWED_GRADIENTS} dynamax gradients",
        ours,
        allowed,
        1,
        f"within {error:.3f} points of the truth",
    )


def _animals(count: int = 10_000, occasions: int = 10) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x, release, time = (
        rng.normal(size=count),
        rng.integers(occasions - 1, size=(count, 1)),
        np.arange(occasions),
    )
    survives = (rng.logistic(size=(count, occasions)) < 0.8 + 0.5 * x[:, None]) | (time <= release)
    seen = survives.cumprod(axis=1) * (rng.random((count, occasions)) < 0.6) * (time > release) + (
        time == release
    )
    return pd.DataFrame({"ch": ["".join(map(str, row)) for row in seen], "x": x})


def cjs() -> Iterator[Comparison]:
    spec = register.Spec(model="cjs", formulas={"survival": "~ x"})
    with tempfile.TemporaryDirectory() as name:
        data, spec_file = Path(name) / "animals.csv", Path(name) / "spec.toml"
        _animals().to_csv(data, index=False)
        spec_file.write_text(spec.to_toml())
        peer = run_r(_MARKED, ["marked"], data)
        timing, result = time_call(lambda: register.fit(data, spec, interval="wald"), seconds=3)
        command = [*POPEST, "register", "fit", data, "--spec", spec_file, "--interval", "wald"]
        peak = [time_command(command, {"POPEST_CACHE": f"{name}/cache"}).peak_bytes for _ in range(2)][1]
    seconds, deviance, *errors = map(float, peer.output.splitlines()[-1].split())
    gap = abs(deviance + 2 * result.log_likelihood)
    spread = np.abs(result.summary()["standard_error"] / errors - 1).max()
    assert gap < 0.01 and spread < 0.01, (gap, spread)
    yield Comparison(
        "CJS, 10,000 animals, with standard errors",
        "marked",
        Timing(timing.run, timing.compile, peak),
        Timing(seconds, peak_bytes=peer.peak_bytes),
        20,
        f"-2 log L to {gap:.0e}, standard errors to {spread:.0e}",
    )


JOBS = (gradient, whole_command, cjs)
