"""Strata that share what they can: each one's coefficients are normal about those of the whole.

    theta_s = theta + u_s,   u_s ~ N(0, the sum over components of variance_j * shape_j)

Each round fits the strata under that prior, and takes their likelihoods as quadratic about the modes. That
is a linear mixed model, whose variances are updated as by Fellner and Schall, with a weak prior on each.

Some changes of theta move N and no cell that can be seen. The shape of the strata's differences must not
decide those, or many strata would outweigh the priors with what is only an artefact of the model's scale.
"""

from functools import partial
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import softmax

from popest_jax.inference.workers import Workers
from popest_jax.multilist.fitting.laplace.regression import Filled, Regression
from popest_jax.multilist.fitting.laplace.scenarios import Averaged, Matrices, square_root
from popest_jax.multilist.models import priors
from popest_jax.multilist.solvers.covariates import Job
from popest_jax.multilist.solvers.posterior_mode import Mode

Vector = Float[np.ndarray, " coefficient"]

COMPONENTS = ("all lists together", "each list", "each pair", "heterogeneity")

# The prior on each variance weighs as much as this many strata.
_PRIOR_STRATA = 3.0
# What the other coefficients may differ by between strata.
_OTHERWISE = 0.03
_UPDATES = 4
# A stratum is shrunk once its odds of being unseen pass this multiple of the median stratum's.
_WELL_BEYOND = 3.0
# A direction is unseen if everyone together has less information on it than this.
_LEAST_INFORMATION = 0.01


class Whole(NamedTuple):
    """The coefficients of the whole, the standard deviations between strata, and the last step's damping."""

    mean: Vector
    between: Float[np.ndarray, " component"]
    step: Vector
    damping: float


def first_guess(regression: Regression, filled: Filled) -> Whole:
    """Independent lists, at their average over the strata that they cover."""
    starts, is_list = regression.starts(filled.counts), regression.roles == "list"
    weights = filled.counts.sum(axis=1)[:, None] * ~regression.layout.absent + 1e-9
    starts[0, is_list] = np.average(starts[:, is_list], axis=0, weights=weights)
    return Whole(starts[0], np.array(priors.BETWEEN_STRATA), 0 * starts[0], 1.0)


def _with_typical(jobs: Job, last: Averaged | None) -> Job:
    """The strata, and last a table of everyone that is held at the whole's coefficients.

    That table carries the whole's prior against extrapolation. A stratum's own begins only well beyond the
    others, or lists that are sparse everywhere would be shrunk once for each stratum.
    """
    seen = jobs.counts.sum(axis=1)
    jobs = Job(*(np.concatenate([part, part[[seen.argmax()]]]) for part in jobs))
    jobs.start[-1], jobs.design[-1], jobs.count_variance[-1], jobs.absent[-1] = jobs.mean[-1], 0, 0, False
    jobs.counts[-1] *= seen.sum() / seen.max()
    jobs.precision[-1] = 1e8 * seen.sum() * np.eye(jobs.mean.shape[1])
    if last is not None:
        jobs.far[:-1, 0] = max(priors.FAR, _WELL_BEYOND * np.exp(np.median(last.modes.log_odds).clip(max=20)))
    return jobs


def _visible(regression: Regression, fisher: Matrices) -> Matrices:
    """The projection onto the directions that the typical table can show. Many lists can show them all."""
    is_judged = ~np.isin(regression.roles, ["covariate", "departure"]) & regression.solver.is_whole
    root = square_root(fisher * np.outer(is_judged, is_judged))
    shown = root @ np.linalg.solve(root.T @ root + _LEAST_INFORMATION * np.eye(len(root)), root.T)
    return shown + np.diag(~is_judged)


class _MixedModel:
    """The linear mixed model, about the whole's present mean, for one `precision` between strata.

    Attributes:
        local: the covariance of each stratum's coefficients, given the whole's.
        follows: how far they move with the whole's.
        information, scores: what each stratum says of the whole. `total` is all the information that counts.
        steps, covariances, weights: under each scenario, the posterior of the change in the whole.
    """

    def __init__(
        self,
        regression: Regression,
        modes: Mode,
        typical: Mode,
        mean: Vector,
        then: Matrices,
        precision: Matrices,
    ) -> None:
        """The modes were found about `mean`, under the precision of `then`."""
        data, visible = modes.information, _visible(regression, typical.fisher)
        self.local = np.linalg.inv(data + precision)
        self.follows = self.local @ precision
        self.information = precision - precision @ self.follows
        self.scores = np.vecmat(np.matvec(data + then, modes.coefficients - mean), self.follows)
        self.total = visible @ self.information.sum(axis=0) @ visible + typical.penalty_information

        prior_means, prior_precisions, constants = regression.all_priors()
        prior_scores = np.matvec(prior_precisions, prior_means - mean)
        score = visible @ self.scores.sum(axis=0) - typical.penalty[0] * typical.gradient + prior_scores
        self.covariances = np.linalg.inv(self.total + prior_precisions)
        self.steps = np.matvec(self.covariances, score)
        squares = np.vecdot(self.steps, score) - np.vecdot(prior_scores, prior_means - mean)
        self.weights = softmax((squares + np.linalg.slogdet(self.covariances)[1]) / 2 + constants)
        self.step, self.covariance = (
            self.weights @ self.steps,
            np.tensordot(self.weights, self.covariances, 1),
        )

    def updated(self, between: np.ndarray, shapes: Matrices) -> np.ndarray:
        """Fellner and Schall's step for the standard deviations between strata."""
        residuals = self.scores - self.information @ self.step
        freedom = self.information - self.information @ self.covariance @ self.information
        squares = between**4 * np.tensordot(shapes, residuals.T @ residuals)
        strata = between**2 * np.tensordot(shapes, freedom.sum(axis=0)).clip(0)
        squares += _PRIOR_STRATA * np.square(priors.BETWEEN_STRATA)
        return np.sqrt(squares / (strata + _PRIOR_STRATA))

    def averaged(self, modes: Mode, prior_precisions: Matrices) -> Averaged:
        """Each stratum's log odds of being unseen, with its own error and those that come from the whole."""
        gradient, own = np.vecmat(modes.gradient, self.follows), np.matvec(self.local, modes.gradient)
        return Averaged(
            modes=Mode(*(part[:, None] for part in modes)),
            covariances=(self.local + self.follows @ self.covariance @ self.follows.mT)[:, None],
            weights=np.tile(self.weights, (len(own), 1)),
            log_odds=modes.log_odds[:, None] + gradient @ self.steps.T,
            own=np.outer(np.vecdot(modes.gradient, own), np.ones_like(self.weights)),
            sampling=np.vecmat(gradient[:, None], self.covariances @ square_root(self.total)),
            model=np.vecmat(gradient[:, None], self.covariances @ np.sqrt(prior_precisions)),
        )


def fit_pooled(
    regression: Regression, filled: Filled, whole: Whole, last: Averaged | None, workers: Workers
) -> tuple[Averaged, Whole]:
    """One round: the strata's modes, and from them a better guess at the whole."""
    mean, between, roles = whole.mean, whole.between, regression.roles
    lists, pairs, heterogeneity = roles == "list", np.isin(roles, ["pair", "given"]), roles == "heterogeneity"
    shapes = np.array([np.outer(lists, lists), *map(np.diag, (lists, pairs, heterogeneity))], float)

    def precision(between: np.ndarray) -> Matrices:
        return np.linalg.inv(np.tensordot(between**2, shapes, 1) + _OTHERWISE**2 * np.eye(len(mean)))

    then, starts = precision(between), mean if last is None else last.modes.coefficients
    jobs = _with_typical(regression.jobs(filled, starts, mean[None], then[None]), last)
    found = regression.modes(jobs, workers)
    modes, typical = (Mode(*(part[rows] for part in found)) for rows in (slice(-1), -1))
    root = square_root(modes.information)
    penalised = modes._replace(information=root @ root.mT + modes.penalty_information)
    solve = partial(_MixedModel, regression, penalised, typical, mean, then)
    present = solve(then)
    between = present.updated(between, shapes)
    for _ in range(_UPDATES - 1):
        between = solve(precision(between)).updated(between, shapes)
    # Where the likelihood is far from quadratic the steps would swing to and fro, so a reversal halves them.
    damping = whole.damping / 2 if present.step @ whole.step < 0 else min(1.0, 1.2 * whole.damping)
    mean = mean + damping * present.step / max(1.0, np.abs(present.step).max())
    return present.averaged(modes, regression.all_priors()[1]), Whole(mean, between, present.step, damping)
