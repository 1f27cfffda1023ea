"""The likelihood of counts or exact times under dynamical survival analysis, as a pure function."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy.special import betaln, gammaln

from popest_jax.epidemic.models import dynamics_for
from popest_jax.epidemic.models.base import NOISES, Dynamics, Named, change_names
from popest_jax.epidemic.solvers import densities, plain, stepper
from popest_jax.epidemic.solvers.quadrature import condensed
from popest_jax.epidemic.solvers.stepper import TINY, Curve, Grid, Scalar
from popest_jax.errors import InputError
from popest_jax.options import check_choice
from popest_jax.runtime import require_float64

Terms = Float[Array, " interval"]

_SOLVERS = {"stepper": stepper.solve, "plain": plain.solve}
_NEGLIGIBLE_MASS = 1e-25


def padded_length(intervals: int) -> int:
    """Series of the same padded length share their compiled programs."""
    return max(64, 1 << (intervals - 1).bit_length())


class Observations(eqx.Module):
    """What `Model.log_likelihood` takes as data. Build it with `from_counts` or `from_times`.

    Attributes:
        counts: per interval, 0 where unreported; for exact times, the weight of each interval's end.
        population: the initial susceptibles, or None if unknown.
        trials: with a population, those in no earlier report.
        weekdays: each interval's share in each day of the week, from Monday.
        removals: how many infectious periods ended, and the total time seen infectious.
        highs: where counts are suppressed, the most that each can be.
        completeness: the share of each interval's cases that has been reported so far.
    """

    grid: Grid
    counts: Terms
    log_factorials: Terms
    population: Scalar | None = None
    trials: Terms | None = None
    log_choices: Terms | None = None
    weekdays: Float[Array, "interval 7"] | None = None
    removals: Float[Array, " 2"] | None = None
    highs: Terms | None = None
    completeness: Terms | None = None
    exact: bool = eqx.field(static=True, default=False)

    @classmethod
    def from_counts(
        cls,
        edges: Float[ArrayLike, " edge"],
        counts: Float[ArrayLike, " interval"],
        *,
        population: float | None = None,
        changes: Sequence[float] | np.ndarray = (),
        weekdays: Float[ArrayLike, "interval 7"] | None = None,
        highs: Float[ArrayLike, " interval"] | None = None,
        completeness: Float[ArrayLike, " interval"] | None = None,
        **fields: Any,
    ) -> "Observations":
        """`counts[j]` fell between `edges[j]` and `edges[j + 1]`, and is NaN where there was no report.

        The epidemic starts at the first edge. Arrays are padded, so that series of a similar length share
        one compiled program.
        """
        edges, counts = np.asarray(edges, float), np.asarray(counts, float)
        if counts.ndim != 1 or edges.shape != (len(counts) + 1,) or not (np.diff(edges) >= 0).all():
            raise InputError("The edges must rise, and number one more than the counts.")
        if (counts < 0).any() or (population is not None and round(np.nansum(counts)) > population):
            raise InputError("Counts must not be negative, nor add up to more than the population.")
        padding = (0, padded_length(len(counts)) - len(counts))
        reported, counts = np.pad(np.isfinite(counts) * 1.0, padding), np.pad(np.nan_to_num(counts), padding)
        grid: Any = (
            np.pad(edges, padding, "edge") - edges[0],
            reported,
            np.asarray(changes, float) - edges[0],
        )
        for name, values in (("highs", highs), ("completeness", completeness)):
            if values is not None:
                fields[name] = np.pad(np.nan_to_num(np.asarray(values, float)), padding)
        floors: Any = _NEGLIGIBLE_MASS * (np.cumsum(fields.get("highs", counts)[::-1])[::-1] == 0)
        if population is not None:
            trials = np.maximum(population - np.cumsum(counts), 0) + counts
            choices = -np.log1p(trials) - betaln(counts + 1, trials - counts + 1)
            fields |= {"population": np.float64(population), "trials": trials, "log_choices": choices}
        if weekdays is not None:
            fields["weekdays"] = np.pad(np.asarray(weekdays, float), (padding, (0, 0)), "edge")
        fields |= {"counts": counts, "log_factorials": gammaln(counts + 1)}
        return cls(Grid(*grid[:3], floors=floors), **fields)

    @classmethod
    def from_times(
        cls,
        onsets: Float[ArrayLike, " case"],
        *,
        end: float | None = None,
        periods: Float[ArrayLike, " ended"] | None = None,
        censored: Float[ArrayLike, " ongoing"] = np.zeros(0),  # noqa: B008
        population: float | None = None,
        changes: Sequence[float] | np.ndarray = (),
    ) -> "Observations":
        """Onsets from time 0 to `end`, by default the last; infectious periods that had ended, or not."""
        onsets = np.sort(np.asarray(onsets, float))
        if not len(onsets) or not 0 <= onsets[0] <= onsets[-1] <= (np.inf if end is None else end):
            raise InputError("Onset times must lie between 0 and the end of observation.")
        nodes, weights = condensed(onsets, changes)
        edges = np.concatenate([[0.0], nodes, [onsets[-1] if end is None else end]])
        periods = np.asarray([] if periods is None else periods, float)
        infectious = periods.sum() + np.sum(np.asarray(censored))
        removals = np.array([len(periods), infectious]) if infectious > 0 else None
        counts = np.append(weights, 0.0)
        return cls.from_counts(
            edges, counts, population=population, changes=changes, removals=removals, exact=True
        )


class Model(eqx.Module):
    """An epidemic model and its reporting noise.

    `params` is a dict with `beta`, `gamma`, `rho` and the model's own, such as `nu` or `sigma`. Overdispersed
    noise needs `cv` and, when the data have no population, `N`. Optional: `reporting`, `weekday` (seven
    factors), and `change_1` and so on, one for each step in the data.

    Args:
        kind: a model's name, or your own `Dynamics`. Transmission is constant between the steps.
        noise: `multinomial` or `overdispersed`.
        solver: `stepper`, or `plain` for `diffrax.diffeqsolve` under automatic differentiation.
    """

    dynamics: Dynamics = eqx.field(static=True)
    noise: str = eqx.field(static=True)
    solver: str = eqx.field(static=True)

    def __init__(
        self, kind: str | Dynamics = "sir", noise: str = "multinomial", solver: str = "stepper"
    ) -> None:
        self.dynamics = dynamics_for(kind)
        self.noise = check_choice("--noise", noise, NOISES)
        self.solver = check_choice("solver", solver, _SOLVERS)

    def log_likelihood(self, params: Named, data: Observations) -> Scalar:
        """Of the data under these parameters. Multinomial noise leaves out its combinatorial constant."""
        require_float64("The epidemic likelihood")
        params = dict(pair for item in params.items() for pair in self.dynamics.by_element(*item).items())
        needed = [*self.dynamics.names, *change_names(len(data.grid.changes))]
        if self.noise == "overdispersed":
            if data.exact:
                raise InputError("Exact times have no overdispersion. Use noise='multinomial'.")
            needed += ["cv", "N"] if data.population is None else ["cv"]
        if absent := [name for name in needed if name not in params]:
            raise InputError(
                f"The parameters lack {', '.join(absent)}. This model needs {', '.join(needed)}."
            )
        return self.given_curve(_SOLVERS[self.solver](self.dynamics, params, data.grid), params, data)

    def given_curve(self, curve: Curve, params: Named, data: Observations) -> Scalar:
        """The log-likelihood, once the equations have been solved."""
        if self.noise == "overdispersed":
            return jnp.sum(self.terms(curve, params, data))
        shares = reported_shares(params, data)
        masses = jnp.where(data.counts > 0, shares * (curve.incidence if data.exact else curve.mass), 1.0)
        value, cases = jnp.sum(data.counts * jnp.log(jnp.maximum(masses, TINY))), jnp.sum(data.counts)
        seen = jnp.sum(shares * curve.mass)
        if data.population is None:
            value -= cases * jnp.log(jnp.maximum(seen, TINY))
        else:
            unseen = curve.unseen[-1] + jnp.sum((data.grid.reported - shares) * curve.mass)
            near_one = jnp.log1p(-jnp.minimum(seen, 0.5))
            log_unseen = jnp.where(seen < 0.5, near_one, jnp.log(jnp.maximum(unseen, TINY)))
            value += (data.population - cases) * log_unseen
        if data.removals is not None:
            rate = params["removal_rate"] if "removal_rate" in params else self.dynamics.removal_rate(params)
            value += data.removals[0] * jnp.log(rate) - rate * data.removals[1]
        return value

    def is_chain(self, params: Named, data: Observations) -> bool:
        """Whether counts are drawn in turn from those not yet reported, rather than independently."""
        complete = "reporting" not in params and "weekday" not in params
        complete = complete and data.highs is None and data.completeness is None
        return data.population is not None and (complete or self.noise == "multinomial")

    def terms(self, curve: Curve, params: Named, data: Observations) -> Terms:
        """The normalised log density of each interval's count. Without a population it needs `N`."""
        shares, cv = reported_shares(params, data), params.get("cv", 0.0)
        if self.is_chain(params, data):
            assert data.trials is not None and data.log_choices is not None
            rest = curve.unseen
            if "reporting" in params or "weekday" in params or data.completeness is not None:
                rest = jnp.maximum(rest + jnp.cumsum((data.grid.reported - shares) * curve.mass), 0.0)
            terms = data.log_choices + densities.beta_binomial(
                data.counts, data.trials, jnp.abs(shares * curve.mass), jnp.abs(rest), cv
            )
        else:
            size = params["N"] if data.population is None else data.population
            means = jnp.abs(size * shares * curve.mass)
            if data.highs is None:
                terms = densities.negative_binomial(data.counts, means, cv) - data.log_factorials
            else:
                terms = (
                    densities.negative_binomial_range(data.counts, data.highs, means, cv)[0]
                    - data.log_factorials
                )
        return data.grid.reported * terms


def reported_shares(params: Named, data: Observations) -> Terms:
    """The expected reports for each case in each interval."""
    shares = data.grid.reported * params.get("reporting", 1.0)
    shares = shares if data.completeness is None else shares * data.completeness
    if "weekday" not in params:
        return shares
    if data.weekdays is None:
        raise InputError("Weekday factors need data that were built with `weekdays`.")
    return shares * jnp.sum(data.weekdays * params["weekday"], axis=1)
