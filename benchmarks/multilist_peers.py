"""The multi-list jobs as the peers do them: dense `expm` in JAX, statsmodels, and three R packages."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import combinations
from pathlib import Path

import numpy as np

from benchmarks.harness import Skipped, Timing, run_r
from popest_jax.runtime import core_count, working

_THRESHOLD_CALLS = {
    "MultipleSystemsEstimation": "estimate_population_stepwise(z)$popest",
    "SparseMSE": "estimatepopulation.0(z)$estimate[[2]]",
}
_THRESHOLD_SCRIPT = """
given <- commandArgs(TRUE)
counts <- as.matrix(read.csv(given[1], header = FALSE))
k <- log2(ncol(counts) + 1)
lists <- outer(seq_len(ncol(counts)), 2^(0:(k - 1)), function(cell, bit) (cell %%/%% bit) %%%% 2)
colnames(lists) <- LETTERS[1:k]
size <- function(row) {
  z <- cbind(lists, count = counts[row, ])[counts[row, ] > 0, ]
  tryCatch(suppressWarnings(%s), error = function(error) -1)
}
invisible(size(1))
cores <- if (.Platform$OS.type == "unix") as.integer(given[2]) else 1
took <- system.time(sizes <- unlist(parallel::mclapply(seq_len(nrow(counts)), size, mc.cores = cores)))
cat(took[["elapsed"]], sprintf("%%.6f", sizes))
"""
_ALL_MODELS_CALLS = {
    "MultipleSystemsEstimation": "estimate_population_bic(z, maxorder = 4)$popest",
    "Rcapture": "{r <- closedpMS.t(z, TRUE, stopiflong = FALSE)$results; r[which.min(r[, 'BIC']), 1]}",
}
_ALL_MODELS_SCRIPT = """
z <- as.matrix(read.csv(commandArgs(TRUE)[1]))
took <- system.time(size <- suppressWarnings(%s))
cat(took[["elapsed"]], size)
"""


def dense_log_likelihood(n_lists: int, counts: np.ndarray) -> Callable:
    """The chain with every pair, through the matrix exponential. `counts` are by pattern."""
    import jax.numpy as jnp
    from jax.scipy.linalg import expm
    from scipy.special import gammaln

    on = (np.arange(1 << n_lists)[:, None] >> np.arange(n_lists)) & 1
    state, joined = np.nonzero(1 - on)

    def log_likelihood(params: jnp.ndarray) -> jnp.ndarray:
        pairs = jnp.zeros((n_lists, n_lists)).at[np.triu_indices(n_lists, 1)].set(params[1 + n_lists :])
        rates = jnp.exp(params[1 : 1 + n_lists] + on @ (pairs + pairs.T))
        flows = jnp.zeros((len(on), len(on))).at[state, state | 1 << joined].set(rates[state, joined])
        means = jnp.exp(params[0]) * expm(flows - jnp.diag(flows.sum(axis=1)))[0, 1:]
        return jnp.sum(counts[1:] * jnp.log(means) - means - gammaln(counts[1:] + 1))

    return log_likelihood


def _statsmodels_search(counts: np.ndarray) -> float:
    """SparseMSE's rule, with its linear programme and rank test, on the cells that can be seen."""
    from scipy.optimize import linprog
    from scipy.special import pdtr, pdtrc
    from statsmodels.genmod.families import Poisson
    from statsmodels.genmod.generalized_linear_model import GLM

    n_lists = len(counts).bit_length()
    on = (np.arange(1, len(counts) + 1)[:, None] >> np.arange(n_lists)) & 1
    pairs = np.column_stack([on[:, a] * on[:, b] for a, b in combinations(range(n_lists), 2)])

    def fit(terms: list[int]) -> tuple[float, np.ndarray] | None:
        design = np.column_stack([np.ones(len(counts)), on, pairs[:, terms]])
        is_empty = counts @ design == 0
        cells = ~design[:, is_empty].any(axis=1)
        design, seen = design[np.ix_(cells, ~is_empty)], counts[cells]
        if np.linalg.matrix_rank(design) < design.shape[1]:
            return None
        if np.linalg.matrix_rank(design[seen > 0]) < design.shape[1]:
            margins = np.column_stack([design.T, design.sum(axis=0)])
            if -linprog(-np.eye(len(seen) + 1)[-1], A_eq=margins, b_eq=seen @ design).fun < 1e-9:
                return None
        fitted, means = GLM(seen, design, Poisson()).fit(), np.zeros(len(counts))
        means[cells] = fitted.mu
        return counts.sum() + np.exp(fitted.params[0]), means

    terms, best = [], fit([])
    while best is not None:
        seen, expected = counts @ pairs, best[1] @ pairs
        tails = np.minimum(pdtr(seen, expected), np.where(seen > 0, pdtrc(seen - 1, expected), 1))
        for pair in np.argsort(tails)[: np.count_nonzero(tails < 0.02)]:
            if pair not in terms and (found := fit([*terms, pair])) is not None:
                terms, best = [*terms, pair], found
                break
        else:
            return best[0]
    return np.inf


def _statsmodels_searches(tables: np.ndarray) -> list[float]:
    with working():
        return [_statsmodels_search(counts) for counts in tables]


def threshold_by_statsmodels(tables: np.ndarray) -> tuple[Timing, np.ndarray]:
    """Seconds per table on all cores, once the workers have started, and each table's N."""
    try:
        import statsmodels  # noqa: F401
    except ImportError:
        raise Skipped("statsmodels is not installed") from None
    with ProcessPoolExecutor(core_count(), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(_statsmodels_searches, [tables[:20]] * 2 * core_count()))
        start = time.perf_counter()
        parts = list(pool.map(_statsmodels_searches, np.array_split(tables, 4 * core_count())))
        return Timing((time.perf_counter() - start) / len(tables)), np.concatenate(parts)


def _timed(script: str, package: str, *arguments: object) -> tuple[float, int, np.ndarray]:
    finished = run_r(script, [package], *arguments)
    seconds, *sizes = map(float, finished.output.splitlines()[-1].split())
    return seconds, finished.peak_bytes, np.array(sizes)


def threshold_in_r(package: str, tables: np.ndarray) -> tuple[Timing, np.ndarray]:
    """Seconds per table on all cores, without R's start, and each table's N."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "tables.csv"
        np.savetxt(path, tables, "%d", ",")
        seconds, peak, sizes = _timed(
            _THRESHOLD_SCRIPT % _THRESHOLD_CALLS[package], package, path, core_count()
        )
    return Timing(seconds / len(tables), peak_bytes=peak), sizes


def all_models_in_r(package: str, path: Path) -> tuple[Timing, float]:
    """The time for every hierarchical model, and N under the best by BIC."""
    seconds, peak, sizes = _timed(_ALL_MODELS_SCRIPT % _ALL_MODELS_CALLS[package], package, path)
    return Timing(seconds, peak_bytes=peak), float(sizes[0])


def latent_classes_in_r(path: Path, classes: int) -> tuple[float, np.ndarray]:
    """LCMCR's seconds for 10,000 iterations of burn-in and 400,000 more, and every hundredth draw of N."""
    script = f"""
    table <- read.csv(commandArgs(TRUE)[1])
    lists <- table[rep(seq_len(nrow(table)), table$count), names(table) != "count"]
    sampler <- lcmCR(data.frame(lapply(lists, factor)), K = {classes}, seed = 1, verbose = FALSE)
    took <- system.time(
        sizes <- lcmCR_PostSampl(sampler, burnin = 10000, samples = 4000, thinning = 100, output = FALSE)
    )
    cat("\\n", took[["elapsed"]], sizes, "\\n")
    """
    seconds, *sizes = map(float, run_r(script, ["LCMCR"], path).output.strip().splitlines()[-1].split())
    return seconds, np.array(sizes)


def huggins_in_r(path: Path) -> tuple[Timing, float]:
    """VGAM's time and N for the prinias, with an effect for each occasion and two covariates."""
    script = """
    birds <- read.csv(commandArgs(TRUE)[1])
    caught <- as.matrix(birds[, -(1:2)])
    took <- system.time(fit <- vglm(caught ~ length + fat, posbernoulli.t, data = birds))
    cat("\\n", took[["elapsed"]], fit@extra$N.hat, "\\n")
    """
    seconds, size = map(float, run_r(script, ["VGAM"], path).output.strip().splitlines()[-1].split())
    return Timing(seconds), size
