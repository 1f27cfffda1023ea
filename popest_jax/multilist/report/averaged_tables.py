"""The tables of a result by Laplace's method."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, gammaln, xlogy

from popest_jax.inference.quantiles import central_limits
from popest_jax.inference.wald import normal_quantile
from popest_jax.multilist.fitting.estimation import SOURCES, Estimation, Strata
from popest_jax.multilist.fitting.pooling import COMPONENTS
from popest_jax.multilist.solvers.fits import poisson_deviance
from popest_jax.results import Estimate

_SIMULATIONS = 499
_MOST_SIMULATED_CELLS = 256


def size_of(found: Estimation, strata: Strata, limits: np.ndarray | None = None) -> Estimate:
    """N for the sum of these strata. People are whole, and so are the limits."""
    point = float(np.sum(found.seen[strata] + found.unseen[strata]))
    if found.options.interval == "none":
        return Estimate(point)
    lower, upper = central_limits(found.total(strata), found.options.level) if limits is None else limits
    error = found.standard_error(strata[0]) if len(strata) == 1 and not found.regression.is_auto else None
    return Estimate(
        point,
        float(min(np.ceil(lower - 0.5), np.floor(point + 1e-6))) + 0.0,
        float(np.ceil(max(upper, point))),
        error,
    )


def uncertainty(found: Estimation, strata: Strata) -> pd.DataFrame:
    """The interval as each source of error joins those before it, and each one's share of its log width."""
    sizes = [
        size_of(found, strata, central_limits(found.total(strata, source), found.options.level))
        for source in SOURCES
    ]
    lower, upper = np.array([(size.lower, size.upper) for size in sizes]).T
    widths = np.maximum.accumulate(np.log(upper / lower.clip(1)))
    shares = np.diff(widths, prepend=0) / max(widths[-1], 1e-300)
    return pd.DataFrame({"source": list(SOURCES), "lower": lower, "upper": upper, "share_of_width": shares})


def scenarios(found: Estimation, stratum: int) -> pd.DataFrame:
    """N under each scenario, before the allowance. `difference` is twice the log of the weights' ratio."""
    fit, seen, regression = found.fit, found.seen[stratum], found.regression
    errors = np.sqrt(
        fit.own[stratum]
        + np.sum(fit.sampling[stratum] ** 2 + fit.model[stratum] ** 2, axis=-1)
        + found.counting_variance[stratum]
    )
    reach = normal_quantile(found.options.level) * errors * np.array([[0], [-1], [1]])
    point, lower, upper = seen + seen * np.exp(fit.log_odds[stratum] + reach)
    weights = fit.weights[stratum]
    columns = {
        "terms": [
            f"{'unequal' if each.heterogeneity else 'alike'}, pairs within {each.spread:g}"
            for each in regression.scenarios
        ],
        "N": point,
        "lower": lower,
        "upper": upper,
        "weight": weights,
        "difference": 2 * np.log(weights.max() / weights.clip(1e-300)),
    }
    return pd.DataFrame(columns)


def steps(found: Estimation) -> pd.DataFrame:
    """How N moves from independent lists to the default."""
    changes = ["independent lists", "add unequal people", "add dependence, and average"]
    return pd.DataFrame(
        {"step": range(3), "change": changes, "N": [*found.simpler, found.seen[0] + found.unseen[0]]}
    )


def coefficients(found: Estimation, stratum: int, size: Estimate) -> pd.DataFrame:
    """On the log scale, with the covariates in their own units and the lists at the covariates' means."""
    regression, fit, basis = found.regression, found.fit, found.observed.profiles.basis
    modes, roles = fit.modes.coefficients[stratum], regression.roles
    weights = fit.weights[stratum] if len(modes) > 1 else np.ones(1)
    mean = weights @ modes
    covariance = np.tensordot(weights, fit.covariances[stratum], 1) + (modes - mean).T * weights @ (
        modes - mean
    )
    units = np.eye(len(mean))
    for role in ("covariate", "departure"):
        if basis is not None and (own := np.flatnonzero(roles == role)).size:
            units[np.ix_(own, own)] = np.kron(
                basis.scaling[1:, 1:], np.eye(len(own) // (len(basis.scaling) - 1))
            )
    mean, errors = units @ mean, np.sqrt(np.diagonal(units @ covariance @ units.T))
    values = mean + normal_quantile(found.options.level) * errors * np.array([[0], [-1], [1]])
    if regression.model.in_time:
        is_list = roles == "list"
        errors = np.where(is_list, errors * expit(mean) / np.logaddexp(0, mean).clip(1e-300), errors)
        values[:, is_list] = np.log(np.logaddexp(0, values[:, is_list]).clip(1e-300))
    table = pd.DataFrame(
        {
            "parameter": regression.names,
            **dict(zip(("estimate", "lower", "upper"), values, strict=True)),
            "standard_error": errors,
        }
    )
    is_shown = (roles != "heterogeneity") | regression.is_auto
    is_shown[roles == "list"] = ~found.absent[stratum]
    level = np.log(np.array([size.estimate, size.lower, size.upper], float).clip(1e-300))
    first = pd.DataFrame([["log_N", *level, np.nan]], columns=table.columns)
    return pd.concat([first, table[is_shown]], ignore_index=True)


def between_strata(found: Estimation) -> pd.DataFrame:
    return pd.DataFrame({"differences_in": list(COMPONENTS), "standard_deviation": found.fit.between})


def cells(found: Estimation, stratum: int) -> dict[str, np.ndarray]:
    """The patterns that a stratum could show, with their observed and expected counts."""
    regression = found.regression
    used = regression.possible & (
        regression.patterns & found.absent[stratum] @ (1 << np.arange(found.absent.shape[1])) == 0
    )
    observed = np.bincount(regression.layout.cell[stratum], found.filled.counts[stratum], len(used))
    return {
        "patterns": regression.patterns[used],
        "observed": observed[used],
        "expected": found.expected[stratum, used],
    }


def fit_measures(found: Estimation, stratum: int) -> dict[str, Any]:
    """The likelihood, the effective number of parameters, and the test of the patterns' deviance.

    The test compares the deviance, with what the parameters took from it put back, with that of tables drawn
    from the fit.
    """
    fit, seen, own = found.fit, found.seen[stratum], cells(found, stratum)
    best = int(fit.weights[stratum].argmax()) if fit.covariances.shape[1] > 1 else 0
    hat = fit.covariances[stratum, best] @ fit.modes.information[stratum, best]
    counts, layout = found.filled.counts[stratum], found.regression.layout
    people = np.bincount(layout.profile[stratum], counts)
    value = (
        counts @ fit.modes.log_shares[stratum, best]
        + np.sum(xlogy(people, people) - people)
        - gammaln(counts + 1).sum()
    )
    n_parameters = round(float(np.trace(hat))) + 1
    deviance = float(
        poisson_deviance(own["observed"], own["expected"]).sum() + 2 * max(seen - own["expected"].sum(), 0)
    )
    test = {"deviance": deviance, "degrees_of_freedom": None, "p_value": None, "simulations": 0}
    solver = found.regression.solver
    if (
        solver.is_whole
        and len(own["patterns"]) <= _MOST_SIMULATED_CELLS
        and not layout.design.shape[-1]
        and not found.options.pool
    ):
        test["degrees_of_freedom"] = max(len(own["patterns"]) - n_parameters, 0)
        if found.options.diagnostics is not False and test["degrees_of_freedom"]:
            drawn = np.random.default_rng(found.options.seed).multinomial(
                round(seen), own["expected"] / own["expected"].sum(), _SIMULATIONS
            )
            worse = poisson_deviance(drawn, own["expected"]).sum(axis=1) >= deviance + np.trace(
                2 * hat - hat @ hat
            )
            test |= {"p_value": (1 + int(worse.sum())) / (1 + _SIMULATIONS), "simulations": _SIMULATIONS}
    bic = -2 * value + np.log(max(seen, 1)) * n_parameters
    return {
        "log_likelihood": float(value),
        "n_parameters": n_parameters,
        "bic": float(bic),
        "deviance": deviance,
        "goodness_of_fit": test,
    }
