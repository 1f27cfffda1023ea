"""The register family beside dynamax and R's `marked`."""

import dataclasses
import functools
import tempfile
import time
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
from popest_jax.inference.workers import open_workers
from popest_jax.register.data.read_panel import read_panel
from popest_jax.register.solvers.encoding import design_of, encode
from popest_jax.register.solvers.partitions import Prepared, prepare
from popest_jax.register.solvers.stretches import Data, tables_of
from popest_jax.runtime import in_float64
from popest_jax.tables import read_table, write_table

PEER_PEOPLE = 50_000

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
        whole = prepared.on(workers)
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
    encoded = encode(people, model)
    steps, (_, state, move, emission, (_, usual, _)) = encoded.steps, encoded.path
    data = encoded.data(people.counts, design_of(prepared.structure, encoded.scored))
    # The first three rows of the emissions say only which state is known. The last move pads the histories.
    shown = np.where((state == 0) & (usual >= 0), 3 + len(data.records[2].profile) + usual, emission)
    place = steps.person, steps.time - steps.time[steps.first][steps.person]
    move_of, shown_of = (np.full((PEER_PEOPLE, len(people.times) + more), -1) for more in (1, 0))
    move_of[place], shown_of[place] = move, shown

    def log_likelihood(params: jax.Array, data: Data, move_of: jax.Array, shown_of: jax.Array) -> jax.Array:
        tables = tables_of(model, params, data)
        matrices = jnp.concatenate([tables.moves[..., 0], jnp.eye(3)[None]])
        endings = jnp.broadcast_to(jnp.where(np.eye(3), 0, -1e30)[..., None], (3, *tables.others.shape[1:]))
        present = endings[0] + tables.usual[:, None]
        emissions = jnp.concatenate([endings, tables.others, present, 0 * endings[:1]])

        def one(emissions: jax.Array, move: jax.Array, shown: jax.Array) -> jax.Array:
            return hmm_filter(matrices[move[0], 0], matrices[move[1:]], emissions[shown]).marginal_loglik

        by_class = jax.vmap(jax.vmap(one, (2, None, None)), (None, 0, 0))(emissions, move_of, shown_of)
        return jax.nn.logsumexp(tables.log_shares + by_class, axis=1).sum()

    arguments = jax.device_put((params, data, move_of, shown_of))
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


def _command(select: str, gradients: int) -> Iterator[Comparison]:
    allowed = Timing(gradients * _dynamax_gradient().timing.run)
    (cold, warm), error = run_command(PEOPLE, "csv", 2, select)
    ours = Timing(warm.seconds, max(cold.seconds - warm.seconds, 0), cold.peak_bytes)
    job = f"register command, --select {select}: read, fit, 20 x 100 BLB, decode"
    yield Comparison(
        job, f"{gradients} dynamax gradients", ours, allowed, 1, f"within {error:.3f} points of the truth"
    )


def whole_command() -> Iterator[Comparison]:
    yield from _command("none", 5)


def default_command() -> Iterator[Comparison]:
    yield from _command("auto", 20)


def host_work() -> Iterator[Comparison]:
    """The part of the whole command that no accelerator can take over."""
    prepared, params = prepared_at_truth(PEOPLE)
    fitted = register.FittedModel(prepared.structure, params, *np.zeros((2, 0, len(params))))
    with tempfile.TemporaryDirectory() as name:
        folder, spec = Path(name), prepared.structure.spec
        register.simulate(PEOPLE).write(folder)
        register.apply(folder / "data.csv", fitted, decode=folder / "states.parquet")
        states, times = pd.read_parquet(folder / "states.parquet"), [time.perf_counter()]
        panel = read_panel(read_table(folder / "data.csv"), spec, spec.factors(), False).people
        times.append(time.perf_counter())
        in_float64(prepare)(panel, register.RegisterModel(), [])
        times.append(time.perf_counter())
        write_table(states, folder / "again.parquet")
        times.append(time.perf_counter())
    parts = "{:.1f} s, {:.1f} s and {:.1f} s".format(*np.diff(times))
    job = "reading, laying out and writing 722,000 people"
    yield Comparison(job, "5 s", Timing(times[-1] - times[0]), Timing(5), 1, parts)


def posterior() -> Iterator[Comparison]:
    simulated, began = register.simulate(PEOPLE), time.perf_counter()
    result = register.fit(simulated.data, simulated.spec, select="none", method="nuts")
    ours, summary = Timing(time.perf_counter() - began), result.summary()
    held = np.mean([row.lower < simulated.truth[str(row.Index)] < row.upper for row in summary.itertuples()])
    found = f"least ESS {summary['ess'].min():.0f}, {held:.0%} held, {result.details['sampler']}"
    yield Comparison("posterior of 722,000 people, with the fit", "10 minutes", ours, Timing(600), 1, found)


def continuous() -> Iterator[Comparison]:
    """A whole fit from Python, with an income that differs in every person-year."""
    simulated = register.simulate(20_000, registers=5, covariates=False, seed=11)
    data = simulated.data.assign(income=np.random.default_rng(0).lognormal(10, 1, len(simulated.data)))

    def timed(formula: str, term: str) -> Timing:
        formulas = {**simulated.spec.formulas, formula: f"{simulated.spec.formulas[formula]} + {term}"}
        spec = dataclasses.replace(simulated.spec, formulas=formulas)
        return time_call(lambda: register.fit(data, spec, select="none", interval="wald"))[0]

    for name in ("emigration", "registers"):
        ours, banded = timed(name, "log(income)"), timed(name, "bands(income, [12000, 40000])")
        ratio = f"{ours.run / banded.run:.1f} times as long as bands"
        yield Comparison(
            f"a continuous covariate in {name}", "3 times bands", ours, Timing(3 * banded.run), 1, ratio
        )


def _animals(count: int = 10_000, occasions: int = 10) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.normal(size=count)
    release = rng.integers(occasions - 1, size=(count, 1))
    occasion = np.arange(occasions)
    survives = (rng.logistic(size=(count, occasions)) < 0.8 + 0.5 * x[:, None]) | (occasion <= release)
    again = survives.cumprod(axis=1) * (rng.random((count, occasions)) < 0.6) * (occasion > release)
    seen = again + (occasion == release)
    return pd.DataFrame({"ch": ["".join(map(str, row)) for row in seen], "x": x})


def cjs() -> Iterator[Comparison]:
    spec = register.Spec(model="cjs", formulas={"survival": "~ x"})
    with tempfile.TemporaryDirectory() as name:
        data, spec_file = Path(name) / "animals.csv", Path(name) / "spec.toml"
        _animals().to_csv(data, index=False)
        spec_file.write_text(spec.to_toml())
        peer = run_r(_MARKED, ["marked"], data)
        timing, result = time_call(lambda: register.fit(data, spec, interval="wald"), seconds=3)
        # The tests of fit show transience here, which the default answers with a second model.
        alone = time_call(lambda: register.fit(data, spec, interval="wald", select="none"), seconds=3)[0]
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
        f"-2 log L to {gap:.0e}, standard errors to {spread:.0e}; {alone.run:.2f} s under --select none",
    )


JOBS = (gradient, whole_command, default_command, host_work, posterior, continuous, cjs)
