"""The likelihood of people with covariates, from each cell's log share at a few points."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from popest_jax.inference.directions import Matrix, Vector
from popest_jax.multilist.solvers.poisson import gram

ByPoint = Float[Array, "point cell"]

# Covariates move all lists by one shift, in which everything is smooth. So with many profiles the kernel is
# evaluated at these Chebyshev points of the shifts' range, and interpolated.
INTERPOLATION_POINTS = 12
CHEBYSHEV = np.polynomial.chebyshev.chebpts1(INTERPOLATION_POINTS)
_TO_SERIES = np.linalg.inv(np.polynomial.chebyshev.chebvander(CHEBYSHEV, INTERPOLATION_POINTS - 1))


class Job(NamedTuple):
    """One table under one normal prior. Each record counts the people of one profile in one cell.

    Attributes:
        count_variance: that of a count that was filled in, being suppressed or of unknown profile.
        varies: 0 to hold everyone alike, and otherwise 1.
        far: where the prior against extrapolation begins, and its scale.
    """

    start: Float[np.ndarray, "*job coefficient"]
    design: Float[np.ndarray, "*job profile column"]
    profile: Int[np.ndarray, "*job record"]
    cell: Int[np.ndarray, "*job record"]
    counts: Float[np.ndarray, "*job record"]
    count_variance: Float[np.ndarray, "*job record"]
    absent: Bool[np.ndarray, "*job list"]
    mean: Float[np.ndarray, "*job coefficient"]
    precision: Float[np.ndarray, "*job coefficient coefficient"]
    varies: Float[np.ndarray, "*job"]
    far: Float[np.ndarray, "*job 2"]


class Sums(NamedTuple):
    """Sums over a job's people.

    Attributes:
        counts: with which the log-likelihood is a weighted sum of those log shares.
        hessian: the part that comes from these counts' moving with the covariates' effects.
        lost: the information that is lost with the counts that were filled in.
    """

    counts: ByPoint
    by_record: Float[Array, " record"]
    by_profile: Float[Array, " profile"]
    log_odds: Float[Array, ""]
    log_odds_gradient: Vector
    gradient: Vector
    hessian: Matrix | float
    lost: Matrix


def _log_weights(job: Job) -> Float[Array, " profile"]:
    """Each profile's log share of the people. A stratum with nobody in it takes its first profile."""
    people = (1e-9 * (jnp.arange(len(job.design)) == 0)).at[job.profile].add(job.counts)
    return jnp.log(people / people.sum())


def direct(shares: ByPoint, jacobian: Float[Array, "point cell coefficient"], job: Job) -> Sums:
    """Each profile is a point."""
    places, weighted = (job.profile, job.cell), shares[:, 0] + _log_weights(job)
    log_odds, scores = jax.nn.logsumexp(weighted), jacobian[places]
    return Sums(
        jnp.zeros_like(shares).at[places].add(job.counts),
        shares[places],
        shares[:, 0],
        log_odds,
        jnp.exp(weighted - log_odds) @ jacobian[:, 0],
        jnp.dot(job.counts, scores),
        0.0,
        gram(scores, job.count_variance),
    )


def interpolated(
    shares: ByPoint,
    jacobian: Float[Array, "point cell coefficient"],
    coefficients: Vector,
    own: slice,
    job: Job,
) -> Sums:
    """Each profile is a mix of the points, which depends only on the covariates' `own` coefficients.

    Nothing that is as long as the people is differentiated in the other coefficients.
    """
    effects, embedding = coefficients[own], np.eye(len(coefficients))[own]

    def series(shares: ByPoint, effects: Vector, profiles: np.ndarray, cells: np.ndarray | int) -> Array:
        """The Chebyshev series through the points, by Clenshaw's recurrence."""
        shifts = jnp.dot(job.design, effects)
        middle, reach = range_of(shifts)
        x, terms = ((shifts - middle) / reach)[profiles], (_TO_SERIES @ shares).T[cells]
        last, before = jnp.zeros_like(x), jnp.zeros_like(x)
        for order in range(INTERPOLATION_POINTS - 1, 0, -1):
            last, before = terms[..., order] + 2 * x * last - before, last
        return terms[..., 0] + x * last - before

    by_record = partial(series, profiles=job.profile, cells=job.cell)
    by_profile = partial(series, profiles=np.arange(len(job.design)), cells=0)

    def chained(on_shares: ByPoint, on_effects: Vector) -> Vector:
        return jnp.tensordot(on_shares, jacobian) + on_effects @ embedding

    gradients = jax.grad(lambda *at: jnp.dot(job.counts, by_record(*at)), (0, 1))
    with_second = jax.jacfwd(lambda at: (gradients(shares, at),) * 2, has_aux=True)
    (mixed, hessian), (counts, on_effects) = with_second(effects)
    cross = jnp.einsum("pcb,pca->ab", mixed, jacobian) @ embedding
    overall = jax.value_and_grad(lambda *at: jax.nn.logsumexp(by_profile(*at) + _log_weights(job)), (0, 1))
    log_odds, on_both = overall(shares, effects)

    def lost() -> Matrix:
        scores = jax.vmap(by_record, (2, None), 1)(jacobian, effects)
        return gram(scores + jax.jacfwd(by_record, 1)(shares, effects) @ embedding, job.count_variance)

    return Sums(
        counts,
        by_record(shares, effects),
        by_profile(shares, effects),
        log_odds,
        chained(*on_both),
        chained(counts, on_effects),
        cross + cross.T + embedding.T @ hessian @ embedding,
        jax.lax.cond(jnp.any(job.count_variance), lost, lambda: jnp.zeros_like(cross)),
    )


def range_of(shifts: Array) -> tuple[Array, Array]:
    """The middle of the shifts, and a little more than half their range."""
    return (shifts.max() + shifts.min()) / 2, (shifts.max() - shifts.min()) / 2 + 0.25
