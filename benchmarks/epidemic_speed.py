"""The epidemic family beside a plain diffrax solve, CmdStan on the same posterior, and EpiNow2."""

import json
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from benchmarks.harness import POPEST, Comparison, Skipped, Timing, data_file, run_r, time_call, time_command
from popest_jax import epidemic
from popest_jax.inference.diagnostics import mixing
from popest_jax.runtime import core_count

POPULATION = 10_000
EDGES = np.arange(51) * 0.2
TRUTH = {"beta": 2.0, "gamma": 0.5, "rho": 0.05}
CHAINS, FEW_DRAWS = 4, 1000

STAN_MODEL = """
functions {
  vector field(real t, vector y, real beta, real gamma) {
    real infections = beta * y[1] * y[2];
    return [-infections, infections - gamma * y[2]]';
  }
}
data { int n; int population; array[n] real ends; vector[n] counts; }
parameters { real<lower=0> beta; real<lower=0> gamma; real<lower=0, upper=1> rho; }
model {
  vector[n + 1] s = append_row(1, to_vector(ode_rk45(field, [1, rho]', 0, ends, beta, gamma)[:, 1]));
  beta ~ gamma(2, 1);
  gamma ~ gamma(2, 1);
  target += dot_product(counts, log(s[1:n] - s[2:])) + (population - sum(counts)) * log(s[n + 1]);
}
"""


class Run(NamedTuple):
    seconds: float
    peak_bytes: int
    ess: float
    means: np.ndarray


def _counts() -> pd.DataFrame:
    return epidemic.simulate(
        population=POPULATION, initial=500, beta=2, gamma=0.5, intervals=50, step=0.2
    ).data


def gradient() -> Iterator[Comparison]:
    import diffrax

    counts = _counts()["cases"].to_numpy(float)
    data = epidemic.Observations.from_counts(EDGES, counts, population=POPULATION)

    def field(time: Any, y: Any, p: Any) -> Any:
        return jnp.stack([-p["beta"] * y[0] * y[1], (p["beta"] * y[0] - p["gamma"]) * y[1]])

    def plain(p: dict[str, Any]) -> Any:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(field),
            diffrax.Tsit5(),
            0.0,
            EDGES[-1],
            0.1,
            jnp.stack([1.0, p["rho"]]),
            p,
            saveat=diffrax.SaveAt(ts=EDGES),
            stepsize_controller=diffrax.PIDController(rtol=1e-6, atol=1e-9),
        )
        s = solution.ys[:, 0]
        return counts @ jnp.log(-jnp.diff(s)) + (POPULATION - counts.sum()) * jnp.log(s[-1])

    params = jax.device_put(TRUTH)
    fast = jax.jit(jax.value_and_grad(lambda p: epidemic.Model().log_likelihood(p, data)))
    slow = jax.jit(jax.value_and_grad(plain))
    (ours, found), (theirs, expected) = time_call(lambda: fast(params)), time_call(lambda: slow(params))
    gap = np.abs(np.divide(jax.tree.leaves(found), jax.tree.leaves(expected)) - 1).max()
    assert gap < 1e-2, gap
    empty, _ = time_call(partial(jax.jit(jax.value_and_grad(lambda p: sum(p.values()))), params), 0.2)
    yield Comparison(
        "epidemic gradient, 50 intervals",
        "diffrax, two states, default adjoint",
        ours,
        theirs,
        8,
        f"value and gradient within {gap:.0e}; a call of nothing takes {1e6 * empty.run:.0f} microseconds",
    )
    # As a sampler calls it, with no return to Python between gradients.
    many = jax.tree.map(lambda value: value * jnp.linspace(0.99, 1.01, 500), params)
    loops = (jax.jit(partial(jax.lax.map, function)) for function in (fast, slow))
    ours, theirs = (time_call(partial(loop, many))[0] for loop in loops)
    yield Comparison("500 of them in one compiled loop", "the same", ours, theirs, 8, "")


def _ours(folder: Path, draws: int) -> Run:
    options = [
        "--population",
        POPULATION,
        "--noise",
        "multinomial",
        "--no-calibration",
        "--draws",
        draws,
        "--json",
    ]
    priors = ["--prior=beta=Gamma(2,1)", "--prior=gamma=Gamma(2,1)", "--prior=rho=Uniform(0,1)"]
    done = time_command(
        [*POPEST, "epidemic", "fit", folder / "cases.csv", *options, *priors],
        {"POPEST_CACHE": str(folder / "cache")},
    )
    found = [json.loads(done.output)["estimates"][name] for name in TRUTH]
    return Run(
        done.seconds,
        done.peak_bytes,
        min(one["ess"] for one in found),
        np.array([one["mean"] for one in found]),
    )


def _stan(folder: Path, draws: int, metric: str) -> Run:
    def chain(index: int) -> int:
        sampling = [
            "sample",
            f"num_samples={draws}",
            "algorithm=hmc",
            f"metric={metric}",
            f"id={index + 1}",
            "random",
            "seed=1",
        ]
        files = [
            "data",
            f"file={folder / 'data.json'}",
            f"init={folder / 'init.json'}",
            "output",
            f"file={folder / f'{index}.csv'}",
            "refresh=0",
        ]
        return time_command([folder / "sir", *sampling, *files]).peak_bytes

    start = time.perf_counter()
    with ThreadPoolExecutor(core_count()) as pool:
        peak = max(pool.map(chain, range(CHAINS))) * min(core_count(), CHAINS)
    seconds = time.perf_counter() - start
    # Reading Stan's draws and finding their ESS is not counted against it.
    values = np.array(
        [pd.read_csv(folder / f"{index}.csv", comment="#")[list(TRUTH)] for index in range(CHAINS)]
    )
    return Run(seconds, peak, min(mixing(values[..., index]).ess for index in range(3)), values.mean((0, 1)))


def _per_extra_draws(few: Run, many: Run) -> Timing:
    return Timing(1e5 * (many.seconds - few.seconds) / (many.ess - few.ess), peak_bytes=many.peak_bytes)


def _agreement(ours: Run, theirs: Run) -> str:
    gap = np.abs(ours.means / theirs.means - 1).max()
    assert gap < 0.01, (ours.means, theirs.means)
    return f"posterior means within {gap:.2%}"


def sampling() -> Iterator[Comparison]:
    if not (cmdstan := os.environ.get("CMDSTAN")) or not Path(cmdstan, "makefile").is_file():
        raise Skipped("CMDSTAN does not name a CmdStan installation")
    with tempfile.TemporaryDirectory() as name:
        folder, counts = Path(name), _counts()
        counts.to_csv(folder / "cases.csv", index=False)
        data = {
            "n": 50,
            "population": POPULATION,
            "ends": EDGES[1:].tolist(),
            "counts": counts["cases"].tolist(),
        }
        (folder / "data.json").write_text(json.dumps(data))
        # From its random starting points Stan's solver can stall, so it starts at the truth.
        (folder / "init.json").write_text(json.dumps(TRUTH))
        (folder / "sir.stan").write_text(STAN_MODEL)
        compiling = time_command(["make", "-C", cmdstan, folder / "sir"])
        stan = {metric: _stan(folder, FEW_DRAWS, metric) for metric in ("diag_e", "dense_e")}
        quickest = min(stan.values(), key=lambda run: run.seconds)
        theirs = Timing(compiling.seconds + quickest.seconds, peak_bytes=compiling.peak_bytes)
        for cache, target in (("cold", 2.5), ("warm", 5)):
            first = _ours(folder, FEW_DRAWS)
            ours = Timing(first.seconds, peak_bytes=first.peak_bytes)
            yield Comparison(
                f"epidemic, start to first answer, {cache} cache",
                "CmdStan, compile and sample",
                ours,
                theirs,
                target,
                _agreement(first, quickest),
            )
        long = _ours(folder, 150_000)
        for metric, label, draws, target in (
            ("diag_e", "defaults", 8000, 15),
            ("dense_e", "dense metric", 20_000, 2),
        ):
            peer = _stan(folder, draws, metric)
            timings = _per_extra_draws(first, long), _per_extra_draws(stan[metric], peer)
            yield Comparison(
                "epidemic, 100,000 more effective draws",
                f"CmdStan, {label}",
                *timings,
                target,
                _agreement(long, peer),
            )


EPINOW2 = """
cases <- read.csv(commandArgs(TRUE)[1]); cases$date <- as.Date(cases$date)
found <- estimate_infections(cases, %s, stan = stan_opts(cores = %d), verbose = FALSE)
r <- summary(found, type = "parameters", params = "R")
cat("\\n", r$median[r$date == max(cases$date)])
"""
# Its manual's example also samples the two distributions' parameters, which are given to popest.
EPINOW2_SETTINGS = {
    "EpiNow2, as in its example": "gt_opts(example_generation_time), "
    "delays = delay_opts(example_incubation_period + LogNormal(mean = 2, sd = 1, max = 10)), "
    "rt = rt_opts(prior = LogNormal(mean = 2, sd = 1))",
    "EpiNow2, given the same distributions": "gt_opts(Gamma(mean = 3.6, sd = 3.1, max = 14)), "
    "delays = delay_opts(Gamma(mean = 7.5, sd = 3.2, max = 20))",
}


def renewal() -> Iterator[Comparison]:
    """EpiNow2's example, 60 days of Italy's cases."""
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "cases.csv"
        pd.read_csv(data_file("epidemic/covid_italy.csv"))[:60].to_csv(path, index=False)
        options = ["--generation-time", "3.6,3.1", "--delay", "7.5,3.2", "--forecast", 7, "--json"]
        command = [*POPEST, "epidemic", "fit", path, *options]
        cold, warm = (time_command(command, {"POPEST_CACHE": f"{name}/cache"}) for _ in range(2))
        ours = Timing(warm.seconds, cold.seconds - warm.seconds, cold.peak_bytes)
        now = json.loads(warm.output)["estimates"]["R_now"]["estimate"]
        for peer, settings in EPINOW2_SETTINGS.items():
            run = run_r(EPINOW2 % (f"generation_time = {settings}", core_count()), ["EpiNow2"], path)
            theirs = Timing(run.seconds, peak_bytes=run.peak_bytes)
            agreement = f"R now {now:.2f} and {float(run.output.split()[-1]):.2f}"
            yield Comparison("epidemic command, R now and a forecast", peer, ours, theirs, 20, agreement)


JOBS = (gradient, sampling, renewal)
