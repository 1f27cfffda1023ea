"""Any prior as a table: the logarithm of its quantile at each of some standard normal values."""

import re

import numpy as np
from jaxtyping import Float
from scipy.special import log_ndtr, ndtr, ndtri

from popest_jax.epidemic.fitting.parameters import Stated

Table = Float[np.ndarray, " knot"]

NORMAL_GRID = np.linspace(-7.5, 7.5, 301)

# These cover the default priors, which then need no NumPyro, whose import takes as long as a fit.
_CLOSED_FORMS = {
    "LogNormal": lambda normal, centre, spread: centre + spread * normal,
    "LogLogistic": lambda normal, centre, scale: centre + scale * (log_ndtr(normal) - log_ndtr(-normal)),
    "LogUniform": lambda normal, low, high: np.log(low) + np.log(high / low) * ndtr(normal),
    "Exponential": lambda normal, rate: np.log(-log_ndtr(-normal) / rate),
    "HalfNormal": lambda normal, scale: np.log(-scale * ndtri(ndtr(-normal) / 2) + 1e-300),
    "Kumaraswamy": lambda normal, a, b: np.log(-np.expm1(log_ndtr(-normal) / b)) / a,
}
_CALL = re.compile(r"(?:([\d.]+) \+ )?(\w+)\(([-+\d.e, ]+)\)")


def log_quantiles(stated: Stated) -> Table:
    """Cut to the parameter's range, with any probability of exactly 1."""
    call = _CALL.fullmatch(stated.distribution) if isinstance(stated.distribution, str) else None
    if call and call[2] in _CLOSED_FORMS:
        table = _CLOSED_FORMS[call[2]](NORMAL_GRID, *map(float, call[3].split(",")))
        if call[1]:
            table = np.logaddexp(table, np.log(float(call[1])))
    else:
        table = _inverted(stated)
    with np.errstate(divide="ignore"):
        bounds = np.log([stated.low, stated.high])
    low, high = ndtr(np.interp(bounds, table, NORMAL_GRID))
    shares = low + (high - low) * np.minimum(ndtr(NORMAL_GRID) / (1 - stated.complete), 1)
    logs = np.clip(np.interp(ndtri(shares), NORMAL_GRID, table), *bounds)
    return np.where(ndtr(NORMAL_GRID) > 1 - stated.complete, 0.0, logs)


def _inverted(stated: Stated) -> Table:
    from popest_jax.epidemic.fitting.priors import prior_for

    prior = prior_for(stated)
    start = max(prior.lower, prior.centre - 14 * prior.spread)
    stop = min(prior.upper, prior.centre + 14 * prior.spread)
    edges = np.linspace(max(start, -120), min(stop, 60), 4097)
    logs = np.nan_to_num(np.asarray(prior.log_density((edges[:-1] + edges[1:]) / 2)), nan=-np.inf)
    masses = np.exp(logs - logs.max()) + 1e-200
    masses /= masses.sum()
    # Each tail is summed from its own end, where it keeps its digits.
    below, above = np.append(0, np.cumsum(masses)), np.append(np.cumsum(masses[::-1])[::-1], 0)
    lower, upper = np.interp(ndtr(NORMAL_GRID), below, edges), np.interp(-ndtr(-NORMAL_GRID), -above, edges)
    return np.where(NORMAL_GRID < 0, lower, upper)
