"""The multi-list jobs, beside their peers."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import combinations

import jax
import numpy as np
import pandas as pd

from benchmarks import multilist_peers as peers
from benchmarks.harness import Comparison, Timing, data_file, time_call
from popest_jax import Result, multilist
from popest_jax.inference import diagnostics
from popest_jax.multilist.solvers.model_space import Tally
from popest_jax.results import Estimate, describe

TABLES = ("uk6", "new_orleans8")
REPLICATES = 1000

Peer = Callable[[np.ndarray], tuple[Timing, np.ndarray]]


def gradient() -> Iterator[Comparison]:
    for n_lists, target in ((8, 100), (10, 2000)):
        lists, generator = list("ABCDEFGHIJ"[:n_lists]), np.random.default_rng(0)
        model = multilist.Chain(lists, term=list(combinations(lists, 2)))
        params = np.append(9.0, generator.normal(0, 0.2, len(model.parameter_names) - 1))
        params[1 : 1 + n_lists] -= 1
        counts = generator.poisson(20, 1 << n_lists).astype(float)
        data = multilist.Counts(counts[model.patterns], 0 * counts)
        # Both sides close over the counts.
        fast = jax.jit(jax.value_and_grad(partial(model.log_likelihood, data=data)))
        slow = jax.jit(jax.value_and_grad(peers.dense_log_likelihood(n_lists, counts)))
        params = jax.device_put(params)
        ours, (value, slope) = time_call(partial(fast, params))
        theirs, (dense_value, dense_slope) = time_call(partial(slow, params))
        gap = max(abs(value / dense_value - 1), np.abs(slope - dense_slope).max() / np.abs(dense_slope).max())
        assert gap < 1e-9, f"the gradients differ by {gap:.1e}"
        job = f"Chain, value and gradient, {n_lists} lists"
        yield Comparison(job, "dense expm", ours, theirs, target, f"within {gap:.0e}")


@cache
def _bootstrap(name: str, **options: str) -> tuple[Timing, Result]:
    """The whole call on a DataFrame, divided by its replicates."""
    table = pd.read_csv(data_file(f"multilist/{name}.csv"))
    whole, result = time_call(
        partial(multilist.fit, table, replicates=REPLICATES, diagnostics=False, **options)
    )
    return Timing(whole.run / REPLICATES, whole.compile / REPLICATES), result


def _beside(peer: str, run: Peer, count: int, targets: tuple[float, float]) -> Iterator[Comparison]:
    """The peer repeats the threshold search on the first `count` of the very same resamples."""
    for name in TABLES:
        ours, result = _bootstrap(name, model="loglinear", select="threshold")
        counts = multilist.LogLinear(result.model["lists"]).prepare(data_file(f"multilist/{name}.csv"))
        tally, size = Tally(counts.low[None], counts.span[None]), round(result.estimates["N"].estimate)
        weights = np.append(size - counts.low.sum(), counts.low[1:])
        theirs, sizes = run(tally.resampled(size, weights, count, np.random.default_rng(0)).low[:, 1:])
        same = np.count_nonzero(np.isclose(sizes, result.fitted[:count], rtol=1e-4))
        assert same >= 0.9 * count, f"only {same} of {count} replicates agree with {peer}"
        agreement = f"the same N in {same} of {count} replicates"
        threshold = Comparison(
            f"Threshold bootstrap, per replicate, {name}", peer, ours, theirs, targets[0], agreement
        )
        yield threshold
        job, other = f"Accelerated chain bootstrap, per replicate, {name}", "another model and search"
        yield dataclasses.replace(
            threshold,
            job=job,
            ours=_bootstrap(name, select="accelerated")[0],
            target=targets[1],
            agreement=other,
        )


def bootstrap_statsmodels() -> Iterator[Comparison]:
    return _beside("statsmodels", peers.threshold_by_statsmodels, 400, (20, 2))


def bootstrap_multiple_systems_estimation() -> Iterator[Comparison]:
    package = "MultipleSystemsEstimation"
    return _beside(package, partial(peers.threshold_in_r, package), 60, (50, 5))


def bootstrap_sparsemse() -> Iterator[Comparison]:
    return _beside("SparseMSE", partial(peers.threshold_in_r, "SparseMSE"), 60, (50, 5))


def _all_models(package: str) -> Iterator[Comparison]:
    path = data_file("multilist/uk5.csv")
    theirs, size = peers.all_models_in_r(package, path)
    options = {"select": "all", "max_order": 4, "criterion": "bic", "interval": "none", "diagnostics": False}
    ours, result = time_call(partial(multilist.fit, path, model="loglinear", **options), seconds=3)
    assert len(result.tables["models"]) == 6893
    assert np.isclose(result.estimates["N"].estimate, size, rtol=1e-5), f"{package} gives {size}"
    yield Comparison(
        "All 6,893 models of uk5", package, ours, theirs, 10, f"the best by BIC gives {size:,.0f}"
    )


def all_models_multiple_systems_estimation() -> Iterator[Comparison]:
    return _all_models("MultipleSystemsEstimation")


def all_models_rcapture() -> Iterator[Comparison]:
    return _all_models("Rcapture")


def latent_classes() -> Iterator[Comparison]:
    """Seconds for 1,000 effective draws of N, with ten classes."""
    path = data_file("multilist/kosovo.csv")
    seconds, draws = peers.latent_classes_in_r(path, 10)
    whole, result = time_call(partial(multilist.fit, path, classes=10), seconds=0)
    size, mixed = result.estimates["N"], diagnostics.mixing(draws[None])
    assert size.ess and mixed
    ours = Timing(1000 * whole.run / size.ess, 1000 * whole.compile / size.ess)
    theirs = Timing(1000 * seconds / mixed.ess)
    lower, middle, upper = np.quantile(draws, [0.025, 0.5, 0.975])
    agreement = f"{describe(size, 0.95)} for {describe(Estimate(middle, lower, upper), 0.95)}"
    yield Comparison(
        "Latent classes, 1,000 effective draws of N, kosovo", "LCMCR", ours, theirs, 2, agreement
    )


def covariates() -> Iterator[Comparison]:
    path = data_file("multilist/prinia.csv")
    theirs, size = peers.huggins_in_r(path)
    options = {"model": "loglinear", "select": "none", "covariates": "~ length + fat"}
    ours, result = time_call(partial(multilist.fit, pd.read_csv(path), **options))
    assert np.isclose(result.estimates["N"].estimate, size, rtol=1e-3), f"VGAM gives {size}"
    yield Comparison("Two covariates on 19 lists, prinia", "VGAM", ours, theirs, 2, f"N = {size:.1f}")


JOBS = (
    latent_classes,
    covariates,
    gradient,
    bootstrap_statsmodels,
    bootstrap_multiple_systems_estimation,
    bootstrap_sparsemse,
    all_models_multiple_systems_estimation,
    all_models_rcapture,
)
