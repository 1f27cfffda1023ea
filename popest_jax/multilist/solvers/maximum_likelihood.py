"""Maximum likelihood for many models and tables in one call, and whether each estimate of N exists."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.special import gammaln

from popest_jax.inference.directions import DAMPED_NEWTON, FISHER_SCORING
from popest_jax.inference.maximize import Evaluation, Settings
from popest_jax.multilist.models.heterogeneity import class_penalty
from popest_jax.multilist.solvers import scores
from popest_jax.multilist.solvers.existence import Support
from popest_jax.multilist.solvers.kernels import Kernel
from popest_jax.multilist.solvers.model_space import Masks, ModelSpace
from popest_jax.multilist.solvers.optimiser import maximize_many, run_padded
from popest_jax.multilist.solvers.poisson import NO_SET, Columns, Counts

PerModel = Float[np.ndarray, " model"]
PerParameter = Float[np.ndarray, "model parameter"]
PerCell = Float[np.ndarray, "model cell"]
Verdicts = Bool[np.ndarray, " model"]

# Stands for minus infinity: the estimate of a term that nobody has.
FLOOR = -100.0
# Past this standard error of log N, the likelihood is flat or still rising as N grows without end.
LARGEST_ERROR = 10.0
# The same holds past this multiple of the square of the number seen. A single overlap gives a quarter.
_RUNAWAY = 100.0


class Models(NamedTuple):
    """Models to fit, a row for each with its own table.

    Attributes:
        complete: whether the table's first cell is a supposed count of the unseen.
        probes: terms outside the model whose scores are wanted.
        held: parameters that stay at their start.
        goals: a fit that cannot reach this log-likelihood is of no use, and may be left unfinished.
    """

    low: PerCell
    span: PerCell
    complete: Verdicts
    masks: Masks
    starts: PerParameter
    probes: Masks
    held: Masks
    goals: PerModel


class Fits(NamedTuple):
    """Fits of several models or, from `take(i)`, of one.

    Attributes:
        size: N. It and both criteria are infinite unless the estimate exists and the fit converged.
        filled: the counts, with each suppressed one at its fitted mean.
        change: the deviance that adding or dropping each term is predicted to move; NaN where not scored.
        guess: where each term would start if it were added.
        information: its first rows are the model's own parameters, in order. Empty unless asked for.
    """

    mask: Masks
    params: PerParameter
    log_likelihood: PerModel
    n_parameters: Int[np.ndarray, " model"]
    exists: Verdicts
    converged: Verdicts
    size: PerModel
    observed: PerModel
    aic: PerModel
    bic: PerModel
    means: PerCell
    filled: PerCell
    change: PerParameter
    guess: PerParameter
    information: Float[np.ndarray, "model slot slot"]

    def take(self, rows: Any) -> "Fits":
        """The fits in these rows."""
        return Fits._make([part[rows] for part in self])

    def put(self, rows: Any, fits: "Fits") -> None:
        """Replace the fits in these rows."""
        for part, new in zip(self, fits, strict=True):
            part[rows] = new

    @property
    def valid(self) -> Verdicts:
        return self.exists & self.converged

    @property
    def unseen(self) -> PerModel:
        return self.means[..., 0]

    def criterion(self, name: str) -> PerModel:
        """AIC or BIC."""
        return self.aic if name == "aic" else self.bic

    def penalty(self, name: str) -> PerModel:
        """What the criterion charges for one parameter."""
        return np.full_like(self.observed, 2.0) if name == "aic" else np.log(np.fmax(self.observed, 1))


class _Job(NamedTuple):
    """One model on the device. Its level may not pass the `ceiling`."""

    start: Float[np.ndarray, "*model slot"]
    columns: Columns
    counts: Counts
    free: Bool[np.ndarray, "*model slot"]
    lower: Float[np.ndarray, "*model slot"]
    complete: Verdicts
    ceiling: PerModel
    goal: PerModel
    is_penalised: Verdicts


def maximize_likelihoods(kernel: Kernel, jobs: _Job, count: Array, lanes: int) -> tuple[Array | None, ...]:
    """The parameters, value, convergence, information, score, means and filled counts of each job."""

    def objective(params: Array, job: _Job) -> Evaluation:
        value, score, information, cells = kernel.evaluate(params, job.columns, job.counts, job.complete)
        means, filled, expected = jnp.where(kernel.possible, cells.means, 0.0), None, cells.expected
        if job.counts.widest:
            filled = jnp.where(jnp.greater(job.counts.span, 0), cells.slope + means, job.counts.low)
        if kernel.classes > 1:
            ridge = class_penalty(len(params), kernel.classes) * job.is_penalised
            value, score = value - ridge @ params**2 / 2, score - ridge * params
            information = jnp.asarray(information) + jnp.diag(ridge)
            # Where the penalty decides along a curved ridge, only the Hessian shows that.
            expected = None if expected is None else jnp.where(job.is_penalised, information, expected)
        # With no gradient, a fit that has run away ends here.
        gradient = score * (params[0] < job.ceiling)
        return Evaluation(value, gradient, information, (expected, score, means, filled))

    def settings(job: _Job) -> Settings:
        direction = DAMPED_NEWTON if kernel.uses_hessian else FISHER_SCORING
        return Settings(direction, jnp.asarray(job.free), jnp.asarray(job.lower), goal=jnp.asarray(job.goal))

    ends = maximize_many(objective, settings, jnp.asarray(jobs.start), jobs, count, lanes)
    expected, *rest = ends.evaluation.extra
    information = ends.evaluation.information if expected is None else expected
    return ends.params, ends.value, ends.converged, information, *rest


class _Slots:
    """Each model's own parameters come first, then its probes, then other terms and padding, held at zero."""

    def __init__(self, masks: Masks, probes: Masks, width: int) -> None:
        self._count, self._width = masks.shape[1], width
        rank = self._padded(np.int8(2) - masks - (masks | probes), 3)
        self._order = np.argsort(rank, axis=1, kind="stable")[:, :width]
        self._places = self._order + rank.shape[1] * np.arange(len(rank))[:, None]

    def _padded(self, values: np.ndarray, padding: float) -> np.ndarray:
        extra = np.full((*values.shape[:-1], max(self._width - self._count, 0)), padding, values.dtype)
        return np.concatenate([values, extra], axis=-1)

    def pack(self, values: np.ndarray, padding: float = 0) -> np.ndarray:
        return self._padded(values, padding).take(self._order if values.ndim == 1 else self._places)

    def unpack(self, values: np.ndarray, absent: float = 0.0) -> PerParameter:
        whole = np.full((len(values), max(self._count, self._width)), absent)
        whole.put(self._places, values)
        return whole[:, : self._count]


def fit_batch(
    space: ModelSpace, shape: tuple[int, int, int], is_scored: bool, is_detailed: bool, models: Models
) -> Fits:
    """Fit the models in one call, whose `shape` is the slots of each, the lanes and the capacity."""
    low, span, complete, masks, starts, probes, held, goals = models
    model, slots, support = space.model, _Slots(masks, probes, shape[0]), Support.of(space, low)
    constant = gammaln(low[:, low.max(axis=0) > 1] + 1).sum(axis=1)
    exists, floored = support.have_estimates(masks, complete), masks & support.empty_terms()
    ceiling = np.log(_RUNAWAY * (10 + low.sum(axis=1) + span.sum(axis=1)) ** 2)
    jobs = _Job(
        slots.pack(np.where(floored, FLOOR, np.where(masks, starts, 0.0))),
        Columns(slots.pack(space.sets, NO_SET), slots.pack(space.targets)),
        Counts(low, span, space.widest),
        slots.pack(masks & ~floored & ~held & exists[:, None]),  # With nothing free, a fit ends at once.
        slots.pack(space.lower, -np.inf),
        complete,
        np.where(complete | model.is_linear, np.inf, ceiling),
        goals + constant,
        np.full(len(masks), model.is_penalised),
    )
    ends = run_padded(maximize_likelihoods, space.kernel, *shape[1:], jobs)
    params, value, converged, information, score, means, filled = ends
    filled = low if filled is None else filled
    observed, is_useful = filled[:, 1:].sum(axis=1), value >= jobs.goal
    size, converged, kept = observed + means[:, 0], converged & is_useful, exists & is_useful

    change, guess = np.full_like(params, np.nan), np.zeros_like(params)
    if (is_scored or not model.is_linear) and kept.any():
        efficient = scores.efficient_information(information[kept], (jobs.free & (params > jobs.lower))[kept])
        change[kept] = scores.predicted_change(params[kept], score[kept], efficient, slots.pack(masks)[kept])
        guess[kept] = scores.first_guesses(score[kept], information[kept])
        if not model.is_linear:
            # The level is log N in the chain, and the log of only the unseen share in the other model.
            share = 1.0 if model.in_time else (means[:, 0] / np.maximum(size, 1e-300))[kept]
            is_fixed = (efficient[:, 0] * LARGEST_ERROR**2 > share**2) & (params[:, 0] < jobs.ceiling)[kept]
            exists[kept] = complete[kept] | is_fixed
    params, value = slots.unpack(params), value - constant
    n_parameters = (masks & (params > space.lower + 1e-8)).sum(axis=1)
    deviance = np.where(exists & converged, -2 * value, np.inf)
    return Fits(
        mask=masks.copy(),
        params=params,
        log_likelihood=value,
        n_parameters=n_parameters,
        exists=exists,
        converged=converged,
        size=np.where(exists & converged, size, np.inf),
        observed=observed,
        aic=deviance + 2 * n_parameters,
        bic=deviance + np.log(np.fmax(observed, 1)) * n_parameters,
        means=means,
        filled=filled,
        change=slots.unpack(change, np.nan),
        guess=slots.unpack(guess),
        information=information if is_detailed else np.zeros((len(masks), 0, 0)),
    )
