"""The posterior mode of a table with covariates, given that its people were seen, for many tables at once.

    log L = the sum over people of log P(pattern | x) - log(1 - P(unseen | x))
    unseen = the sum over people of P(unseen | x) / (1 - P(unseen | x))

A kernel gives each pattern's probability with its derivatives, at one point in its parameters. Heterogeneity
and covariates only choose such points and mix them.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from popest_jax.inference.directions import DAMPED_NEWTON, FISHER_SCORING, Vector
from popest_jax.inference.maximize import Evaluation, Settings
from popest_jax.multilist.models import priors
from popest_jax.multilist.models.heterogeneity import FRAILTY_LOG_WEIGHTS, frailty
from popest_jax.multilist.solvers.covariates import CHEBYSHEV, ByPoint, Job, direct, interpolated, range_of
from popest_jax.multilist.solvers.kernels import Kernel
from popest_jax.multilist.solvers.optimiser import maximize_many
from popest_jax.multilist.solvers.plain import IndependentKernel
from popest_jax.multilist.solvers.poisson import Columns, gram

Output = TypeVar("Output")
Points = Float[Array, "point node parameter"]

_ABSENT = -40.0


class Mode(NamedTuple):
    """A job's best coefficients. `log_odds` are those of being unseen, and `gradient` is theirs.

    Attributes:
        value: the log posterior, without the prior's constant.
        information: that of the data, less what is lost with the counts that were filled in.
        fisher: the expected information, as far as the solver has the cells for it.
        penalty: the first and second derivatives, in the log odds, of minus the log prior on extrapolation.
        log_shares: the log probability of each record's cell, given its profile and that it was seen.
    """

    coefficients: Float[np.ndarray, "*job coefficient"]
    value: Float[np.ndarray, "*job"]
    converged: Bool[np.ndarray, "*job"]
    information: Float[np.ndarray, "*job coefficient coefficient"]
    fisher: Float[np.ndarray, "*job coefficient coefficient"]
    penalty: Float[np.ndarray, "*job 2"]
    log_odds: Float[np.ndarray, "*job"]
    gradient: Float[np.ndarray, "*job coefficient"]
    profile_log_odds: Float[np.ndarray, "*job profile"]
    log_shares: Float[np.ndarray, "*job record"]
    expected: Float[np.ndarray, "*job cell"]

    @property
    def penalty_information(self) -> Float[np.ndarray, "*job coefficient coefficient"]:
        """The information in the prior against extrapolation."""
        outer = self.gradient[..., None] * self.gradient[..., None, :]
        return np.nan_to_num(self.penalty[..., 1, None, None] * outer)


class Conditional(eqx.Module):
    """The coefficients are the model's own, the lists', the terms', heterogeneity, and the covariates'.

    Attributes:
        cells: the kernel's cells that are used, the unseen first.
        lists: where the lists' effects start and end among the kernel's parameters.
        in_time: whether the lists' effects are log rates. Their coefficients are logits all the same.
        is_whole: whether `cells` are all that there are.
        in_turn: evaluate the kernel at one point after another, which saves memory and, on a CPU, time.
    """

    kernel: Kernel | IndependentKernel
    columns: Columns
    cells: Int[ArrayLike, " cell"]
    lists: tuple[int, int] = eqx.field(static=True)
    in_time: bool = eqx.field(static=True)
    is_heterogeneous: bool = eqx.field(static=True)
    is_interpolated: bool = eqx.field(static=True)
    is_whole: bool = eqx.field(static=True)
    in_turn: bool = eqx.field(static=True)

    @property
    def uses_hessian(self) -> bool:
        """The expected information needs every cell of every profile."""
        return self.is_interpolated or not self.is_whole

    def _split(self, coefficients: Vector, job: Job) -> list[Vector]:
        """The kernel's own, heterogeneity, the covariates' effects, and the lists' departures from those."""
        size = np.size(self.columns.sets) - 1
        return jnp.split(coefficients, [size, size + 1, size + 1 + job.design.shape[1]])

    def _points(self, coefficients: Vector, job: Job) -> Points:
        """The kernel's parameters at each point, and each node of the frailty."""
        params, (dependence,), effects, departures = self._split(coefficients, job)
        shifts = jnp.dot(job.design, effects)[:, None]
        if self.is_interpolated:
            middle, reach = range_of(shifts)
            shifts = (middle + reach * CHEBYSHEV)[:, None]
        elif departures.size:
            shifts += job.design @ departures.reshape(len(effects), -1)
        log_factors = np.zeros(1)
        if self.in_time and self.is_heterogeneous:
            log_factors, dependence = frailty(dependence)
        sets, targets = self.columns
        is_pair = (jax.lax.population_count(jnp.asarray(sets)) == 2) & (sets == targets)
        params = jnp.append(0.0, params) + is_pair * dependence * job.varies
        before, lists, after = jnp.split(params, self.lists)
        lists = jnp.where(job.absent, _ABSENT, jnp.log(jax.nn.softplus(lists)) if self.in_time else lists)
        lists += shifts[:, None] + job.varies * log_factors[:, None]
        before, after = (jnp.broadcast_to(part, (*lists.shape[:2], len(part))) for part in (before, after))
        return jnp.concatenate([before, lists, after], axis=-1)

    def _at_each(self, function: Callable[..., Output], *arguments: Array) -> Output:
        flat = [part.reshape(-1, *part.shape[2:]) for part in arguments]
        found = jax.lax.map(lambda at: function(*at), flat) if self.in_turn else jax.vmap(function)(*flat)
        return jax.tree.map(lambda part: part.reshape(*arguments[0].shape[:2], *part.shape[1:]), found)

    def evaluate(self, coefficients: Vector, job: Job) -> Evaluation:
        """The log posterior, with its gradient and information."""
        kernel, columns, cells = self.kernel, self.columns, self.cells
        maps, points = jax.jacfwd(lambda at: (self._points(at, job),) * 2, has_aux=True)(coefficients)
        log_shares, jacobians = self._at_each(lambda params: kernel.shares(params, columns, cells), points)
        shares, by_node = _given_seen(log_shares)
        jacobian = jnp.sum(by_node[..., None] * (jacobians @ maps), axis=1)
        jacobian += jnp.exp(shares[:, :1, None]) * jacobian[:, :1]
        if self.is_interpolated:
            covariates = slice(np.size(columns.sets), np.size(columns.sets) + job.design.shape[1])
            people = interpolated(shares, jacobian, coefficients, covariates, job)
        else:
            people = direct(shares, jacobian, job)
        is_seen = jnp.asarray(kernel.possible)[cells] & (np.arange(np.size(cells)) > 0)
        expected = jnp.where(is_seen, jnp.exp(shares), 0.0) * people.counts.sum(axis=1, keepdims=True)
        information = fisher = gram(jacobian.reshape(expected.size, -1), expected.ravel())
        if self.uses_hessian:

            def log_likelihood(at: Vector, log_shares: Array) -> Array:
                moved = jnp.einsum("pnck,pnk->pnc", jacobians, self._points(at, job) - points)
                return jnp.vdot(people.counts, _given_seen(log_shares + moved)[0])

            weights = jax.grad(log_likelihood, 1)(coefficients, log_shares)
            own = self._at_each(lambda at, on: kernel.curvature(at, columns, cells, on), points, weights)
            hessian = jax.hessian(log_likelihood)(coefficients, log_shares) + people.hessian
            information = -hessian - jnp.einsum("pnka,pnkb->ab", maps, own @ maps)

        log_odds, gradient, away = people.log_odds, people.log_odds_gradient, coefficients - job.mean
        excess, slope = jax.jvp(lambda at: priors.extrapolation(at, *job.far), (log_odds,), (1.0,))
        details = information - people.lost, fisher, slope * jnp.stack([excess, slope]), log_odds, gradient
        return Evaluation(
            job.counts @ people.by_record - (away @ job.precision @ away + excess**2) / 2,
            people.gradient - job.precision @ away - excess * slope * gradient,
            information + job.precision + slope**2 * jnp.outer(gradient, gradient),
            (*details, people.by_profile, people.by_record, expected.sum(axis=0)),
        )


def _given_seen(log_shares: Float[Array, "point node cell"]) -> tuple[ByPoint, Array]:
    """The log shares of those seen, the first being the log odds of the unseen; and each node's part."""
    log_shares += FRAILTY_LOG_WEIGHTS[:, None] if log_shares.shape[1] > 1 else 0.0
    mixed = jax.nn.logsumexp(log_shares, axis=1)
    log_seen = jnp.log(-jnp.expm1(jnp.minimum(mixed[:, :1], -1e-12)))
    return mixed - log_seen, jnp.exp(log_shares - mixed[:, None])


def find_modes(model: Conditional, jobs: Job, count: ArrayLike, lanes: int) -> tuple[Array, ...]:
    """The parts of the `Mode` of the first `count` jobs, `lanes` at a time under `vmap`, in one program."""
    direction = DAMPED_NEWTON if model.uses_hessian else FISHER_SCORING
    settings = Settings(direction, tolerance=1e-7, max_evaluations=1000, max_step=2.0)
    objective = partial(Conditional.evaluate, model)
    ends = maximize_many(objective, lambda _: settings, jnp.asarray(jobs.start), jobs, count, lanes)
    return ends.params, ends.value, ends.converged, *ends.evaluation.extra
