"""The tables of a fit by Laplace's method."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit, gammaln, xlogy

from popest_jax.inference.wald import normal_quantile
from popest_jax.multilist.data.patterns import Fitted
from popest_jax.multilist.fitting.laplace.sizes import SOURCES, Sizes
from popest_jax.multilist.report import common
from popest_jax.multilist.solvers.poisson import poisson_deviance
from popest_jax.results import Estimate

_SIMULATIONS = 499
_MOST_SIMULATED_CELLS = 256


def _reach(found: Sizes, errors: np.ndarray) -> np.ndarray:
    """What to add to some values to have them, their lower limits and their upper limits."""
    return normal_quantile(found.options.level) * errors * np.array([[0], [-1], [1]])


def uncertainty(found: Sizes) -> pd.DataFrame:
    """The interval as each source of error joins those before it, and each one's share of its log width."""
    sizes = [found.total(np.arange(len(found.seen)), source) for source in SOURCES]
    lower, upper = np.array([(size.lower, size.upper) for size in sizes]).T
    widths = np.maximum.accumulate(np.log(upper / lower.clip(1)))
    shares = np.diff(widths, prepend=0) / max(widths[-1], 1e-300)
    return pd.DataFrame({"source": list(SOURCES), "lower": lower, "upper": upper, "share_of_width": shares})


def scenarios(found: Sizes, stratum: int) -> pd.DataFrame:
    """N under each scenario, before the allowance. `difference` is twice the log of the weights' ratio."""
    log_odds = found.fit.log_odds[stratum] + _reach(found, np.sqrt(found.variances[stratum]))
    sizes, weights = found.seen[stratum] * (1 + np.exp(log_odds)), found.fit.weights[stratum]
    names = [
        f"{'unequal' if each.heterogeneity else 'alike'}, pairs within {each.spread:g}"
        for each in found.regression.scenarios
    ]
    columns = {"terms": names, **common.with_limits("N", sizes), "weight": weights}
    return pd.DataFrame(columns | {"difference": 2 * np.log(weights.max() / weights.clip(1e-300))})


def steps(found: Sizes) -> pd.DataFrame:
    """How N moves from independent lists to the default."""
    changes = ["independent lists", "add unequal people", "add dependence, and average"]
    sizes = [*found.simpler, found.seen[0] + found.unseen[0]]
    return pd.DataFrame({"step": range(3), "change": changes, "N": sizes})


def coefficients(found: Sizes, stratum: int, size: Estimate) -> pd.DataFrame:
    """On the log scale, with the covariates in their own units and the lists at the covariates' means."""
    regression, fit, basis = found.regression, found.fit, found.observed.profiles.basis
    modes, roles = fit.modes.coefficients[stratum], regression.roles
    weights = fit.weights[stratum] if len(modes) > 1 else np.ones(1)
    away, units, is_list = modes - weights @ modes, np.eye(len(roles)), roles == "list"
    covariance = np.tensordot(weights, fit.covariances[stratum], 1) + away.T * weights @ away
    for role in ("covariate", "departure"):
        if basis is not None and (own := np.flatnonzero(roles == role)).size:
            scaling = basis.scaling[1:, 1:]
            units[np.ix_(own, own)] = np.kron(scaling, np.eye(len(own) // len(scaling)))
    mean, errors = units @ (weights @ modes), np.sqrt(np.diagonal(units @ covariance @ units.T))
    values = mean + _reach(found, errors)
    if regression.model.in_time:  # The lists' coefficients are logits, and are shown as log rates.
        errors = np.where(is_list, errors * expit(mean) / np.logaddexp(0, mean).clip(1e-300), errors)
        values[:, is_list] = np.log(np.logaddexp(0, values[:, is_list]).clip(1e-300))
    is_shown = (roles != "heterogeneity") | regression.is_auto
    is_shown[is_list] = ~regression.layout.absent[stratum]
    level = np.log(np.array([size.estimate, size.lower, size.upper], float).clip(1e-300))
    columns = common.with_limits("estimate", np.column_stack([level, values[:, is_shown]]))
    names, errors = ["log_N", *np.array(regression.names)[is_shown].tolist()], [np.nan, *errors[is_shown]]
    return pd.DataFrame({"parameter": names, **columns, "standard_error": errors})


def cells(found: Sizes, stratum: int) -> Fitted:
    """The patterns that a stratum could show."""
    regression, layout, lists = found.regression, found.regression.layout, found.observed.lists
    used = regression.possible & (regression.patterns & layout.absent_patterns[stratum] == 0)
    observed = np.bincount(layout.cell[stratum], found.filled.counts[stratum], len(used))
    return Fitted(lists, regression.patterns[used], observed[used], found.expected[stratum, used])


def fit_measures(found: Sizes, stratum: int) -> tuple[float, int, dict[str, Any]]:
    """The log-likelihood, the effective number of parameters, and BIC with the test of the deviance.

    The test compares the deviance, with what the parameters took from it put back, with that of tables drawn
    from the fit.
    """
    fit, seen, own, layout = found.fit, found.seen[stratum], cells(found, stratum), found.regression.layout
    best = int(fit.weights[stratum].argmax()) if fit.covariances.shape[1] > 1 else 0
    hat = fit.covariances[stratum, best] @ fit.modes.information[stratum, best]
    counts = found.filled.counts[stratum]
    people = np.bincount(layout.profile[stratum], counts)
    value = counts @ fit.modes.log_shares[stratum, best] - gammaln(counts + 1).sum()
    value = float(value + np.sum(xlogy(people, people) - people))
    n_parameters = round(float(np.trace(hat))) + 1
    deviance, freedom, test = common.deviance_of(own), None, None
    is_plain = found.regression.solver.is_whole and not layout.design.shape[-1] and not found.options.pool
    if is_plain and len(own.patterns) <= _MOST_SIMULATED_CELLS:
        freedom = max(len(own.patterns) - n_parameters, 0)
    if freedom and found.options.diagnostics is not False:
        generator = np.random.default_rng(found.options.seed)
        drawn = generator.multinomial(round(seen), own.expected / own.expected.sum(), _SIMULATIONS)
        worse = poisson_deviance(drawn, own.expected).sum(axis=1) >= deviance + np.trace(2 * hat - hat @ hat)
        test = (1 + int(worse.sum())) / (1 + _SIMULATIONS), _SIMULATIONS
    bic = float(-2 * value + np.log(max(seen, 1)) * n_parameters)
    return value, n_parameters, {"bic": bic, **common.goodness_of_fit(deviance, freedom, test)}


def comparison(each_model: Sequence[Sizes], terms: Sequence[str]) -> pd.DataFrame:
    """The total and the criteria under each model."""
    rows = []
    for found, named in zip(each_model, terms, strict=True):
        strata = list(range(len(found.seen)))
        size = Estimate(None) if any(map(found.failure, strata)) else found.total(np.array(strata))
        values, counts, details = zip(*(fit_measures(found, at) for at in strata), strict=True)
        aic, bic = 2 * (sum(counts) - sum(values)), sum(each["bic"] for each in details)
        rows.append((found.regression.model, size, aic, bic, sum(counts), named))
    return common.comparison(rows)
