"""The posterior mode of a table with covariates, given that its people were seen, for many tables at once.

    log L = the sum over people of log P(pattern | x) - log(1 - P(unseen | x))
    unseen = the sum over people of P(unseen | x) / (1 - P(unseen | x))

A kernel gives each pattern's probability with its derivatives, at one point in its parameters. Heterogeneity
and covariates only choose such points and mix them, so all that is left to automatic differentiation.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from popest_jax.inference.directions import DAMPED_NEWTON, FISHER_SCORING, Matrix, Vector
from popest_jax.inference.maximize import Evaluation, Settings
from popest_jax.multilist.models import priors
from popest_jax.multilist.models.heterogeneity import frailty
from popest_jax.multilist.solvers.batch import compiled
from popest_jax.multilist.solvers.poisson import Columns
from popest_jax.multilist.solvers.problem import Kernel
from popest_jax.multilist.solvers.queue import maximize_many

Output = TypeVar("Output")
Points = Float[Array, "point node parameter"]

# Covariates move all lists by one shift, in which everything is smooth. So with many profiles the kernel is
# evaluated at these Chebyshev points of the shifts' range, and interpolated.
INTERPOLATION_POINTS = 12
_CHEBYSHEV = np.polynomial.chebyshev.chebpts1(INTERPOLATION_POINTS)
_TO_SERIES = np.linalg.inv(np.polynomial.chebyshev.chebvander(_CHEBYSHEV, INTERPOLATION_POINTS - 1))
_ABSENT = -40.0


class Job(NamedTuple):
    """One table under one normal prior. Each record counts the people of one profile in one cell.

    Attributes:
        doubt: the variance of a count that was filled in, being suppressed or of unknown profile.
        varies: 0 to hold everyone alike, and otherwise 1.
        shrinks: the weight of the prior against extrapolation.
    """

    start: Float[np.ndarray, "*job coefficient"]
    design: Float[np.ndarray, "*job profile column"]
    profile: Int[np.ndarray, "*job record"]
    cell: Int[np.ndarray, "*job record"]
    counts: Float[np.ndarray, "*job record"]
    doubt: Float[np.ndarray, "*job record"]
    absent: Bool[np.ndarray, "*job list"]
    mean: Float[np.ndarray, "*job coefficient"]
    precision: Float[np.ndarray, "*job coefficient coefficient"]
    varies: Float[np.ndarray, "*job"]
    shrinks: Float[np.ndarray, "*job"]


class Mode(NamedTuple):
    """A job's best coefficients. `log_odds` are those of being unseen, and `gradient` is theirs.

    Attributes:
        value: the log posterior, without the prior's constant.
        information: that of the data, less what the doubts take from it.
        restraint: the curvature of the prior against extrapolation, along the log odds.
        log_shares: the log probability of each record's cell, given its profile and that it was seen.
    """

    coefficients: Float[np.ndarray, "*job coefficient"]
    value: Float[np.ndarray, "*job"]
    converged: Bool[np.ndarray, "*job"]
    information: Float[np.ndarray, "*job coefficient coefficient"]
    restraint: Float[np.ndarray, "*job"]
    log_odds: Float[np.ndarray, "*job"]
    gradient: Float[np.ndarray, "*job coefficient"]
    profile_log_odds: Float[np.ndarray, "*job profile"]
    log_shares: Float[np.ndarray, "*job record"]
    expected: Float[np.ndarray, "*job cell"]


class Conditional(eqx.Module):
    """The coefficients are the model's own, the lists', the terms', heterogeneity, and the covariates'.

    Attributes:
        cells: the kernel's cells that are used, the unseen first.
        in_time: whether the lists' effects are log rates. Their coefficients are logits all the same.
        is_whole: whether `cells` are all that there are.
        in_turn: evaluate the kernel at one point after another, to save memory.
    """

    kernel: Kernel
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

    def points(
        self, coefficients: Vector, job: Job
    ) -> tuple[Points, ArrayLike, Float[Array, "profile point"]]:
        """The kernel's parameters at each point and node, the nodes' log weights, and each profile's mix."""
        size, (first, last), width = np.size(self.columns.sets) - 1, self.lists, job.design.shape[1]
        params, dependence = jnp.append(0.0, coefficients[:size]), coefficients[size]
        effects, departures = jnp.split(coefficients[size + 1 :], [width])
        shifts, mix = (job.design @ effects)[:, None], jnp.eye(len(job.design) * (not self.is_interpolated))
        if self.is_interpolated:
            middle, reach = (shifts.max() + shifts.min()) / 2, (shifts.max() - shifts.min()) / 2 + 0.25
            mix = _chebyshev((shifts[:, 0] - middle) / reach) @ _TO_SERIES
            shifts = (middle + reach * _CHEBYSHEV)[:, None]
        elif departures.size:
            shifts += job.design @ departures.reshape(width, -1)
        log_factors, log_weights = jnp.zeros(1), np.zeros(1)
        if self.in_time and self.is_heterogeneous:
            log_factors, log_weights, dependence = frailty(dependence)
        is_pair = (jax.lax.population_count(jnp.asarray(self.columns.sets)) == 2) & (
            self.columns.sets == self.columns.targets
        )
        params += is_pair * dependence * job.varies
        lists = params[1 + first : 1 + last]
        lists = jnp.where(job.absent, _ABSENT, jnp.log(jax.nn.softplus(lists)) if self.in_time else lists)
        lists += shifts[:, None] + job.varies * log_factors[:, None]
        params = jnp.broadcast_to(params, (*lists.shape[:2], size + 1))
        return (
            jnp.concatenate([params[..., : 1 + first], lists, params[..., 1 + last :]], -1),
            log_weights,
            mix,
        )

    def _at_each(self, function: Callable[..., Output], *arguments: Array) -> Output:
        flat = [part.reshape(-1, *part.shape[2:]) for part in arguments]
        found = (
            jax.lax.map(lambda parts: function(*parts), flat) if self.in_turn else jax.vmap(function)(*flat)
        )
        return jax.tree.map(lambda part: part.reshape(*arguments[0].shape[:2], *part.shape[1:]), found)

    def evaluate(self, coefficients: Vector, job: Job) -> Evaluation:
        """The log posterior, with its gradient and information."""
        kernel, columns, cells = self.kernel, self.columns, self.cells
        points, _, mix = self.points(coefficients, job)
        log_shares, jacobians = self._at_each(lambda params: kernel.shares(params, columns, cells), points)
        people = jnp.zeros(len(job.design)).at[job.profile].add(job.counts)
        is_seen = jnp.asarray(kernel.possible)[cells] & (np.arange(np.size(cells)) > 0)

        def given_seen(coefficients: Vector, log_shares: Array) -> tuple[Array, Array, Array]:
            """Log shares of those seen: by point and cell, by record, and of all the unseen."""
            moved, log_weights, mix = self.points(coefficients, job)
            log_shares += jnp.einsum("pnck,pnk->pnc", jacobians, moved - points)
            mixed = jax.nn.logsumexp(log_shares + jnp.asarray(log_weights)[:, None], axis=1)
            mixed -= jnp.log(-jnp.expm1(jnp.minimum(mixed[:, :1], -1e-12)))
            if self.is_interpolated:
                by_record, log_odds = jnp.sum(mix[job.profile] * mixed.T[job.cell], axis=1), mix @ mixed[:, 0]
            else:
                by_record, log_odds = mixed[job.profile, job.cell], mixed[:, 0]
            weights = people + 1e-9 * (np.arange(len(people)) == 0)
            return mixed, by_record, jax.nn.logsumexp(log_odds + jnp.log(weights / weights.sum()))

        (by_cell, scores, gradient), (mixed, by_record, log_odds) = jax.jacfwd(
            lambda at: (given_seen(at, log_shares),) * 2, has_aux=True
        )(coefficients)
        expected = jnp.where(is_seen, jnp.exp(mixed), 0.0) * (people @ mix)[:, None]
        if self.uses_hessian:

            def log_likelihood(coefficients: Vector, log_shares: Array) -> Array:
                return jnp.dot(job.counts, given_seen(coefficients, log_shares)[1])

            weights = jax.grad(log_likelihood, 1)(coefficients, log_shares)
            own = self._at_each(
                lambda params, on: kernel.curvature(params, columns, cells, on), points, weights
            )
            maps = jax.jacfwd(lambda at: self.points(at, job)[0])(coefficients)
            information = -jax.hessian(log_likelihood)(coefficients, log_shares) - jnp.einsum(
                "pnka,pnkb->ab", maps, own @ maps
            )
        else:
            information = _gram(by_cell.reshape(expected.size, -1), expected.ravel())

        excess, slope = jax.value_and_grad(priors.extrapolation_excess)(log_odds)
        away, restraint = coefficients - job.mean, job.shrinks * slope**2
        details = (
            information - _gram(scores, job.doubt),
            restraint,
            log_odds,
            gradient,
            mix @ mixed[:, 0],
            by_record,
            expected.sum(axis=0),
        )
        return Evaluation(
            job.counts @ by_record - (away @ job.precision @ away + job.shrinks * excess**2) / 2,
            job.counts @ scores - job.precision @ away - job.shrinks * excess * slope * gradient,
            information + job.precision + restraint * jnp.outer(gradient, gradient),
            details,
        )


def _gram(rows: Float[Array, "row coefficient"], weights: ArrayLike) -> Matrix:
    return (rows.T * weights) @ rows


def _chebyshev(x: Float[Array, " profile"]) -> Float[Array, "profile point"]:
    return jnp.cos(jnp.arccos(x)[:, None] * np.arange(INTERPOLATION_POINTS))


def climb(model: Conditional, jobs: Job, count: ArrayLike, lanes: int) -> tuple[Array, ...]:
    """The parts of the `Mode` of the first `count` jobs, `lanes` at a time under `vmap`, in one program."""
    direction = DAMPED_NEWTON if model.uses_hessian else FISHER_SCORING
    settings = Settings(direction, tolerance=1e-7, max_step=2.0)
    ends = maximize_many(
        partial(Conditional.evaluate, model), lambda _: settings, jnp.asarray(jobs.start), jobs, count, lanes
    )
    return ends.params, ends.value, ends.converged, *ends.evaluation.extra


def climb_batch(model: Conditional, lanes: int, capacity: int, jobs: Job) -> Mode:
    """`climb`, padded to a fixed shape, so that any number of tables share one compiled program."""
    count = len(jobs.start)
    padded = Job(*(np.concatenate([part, np.repeat(part[:1], capacity - count, axis=0)]) for part in jobs))
    return Mode(*(np.asarray(part)[:count] for part in compiled(climb)(model, padded, count, lanes)))
