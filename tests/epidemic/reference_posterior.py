"""The default SIR posterior without calibration, by brute force. It shares no code with the package."""

import numpy as np
from scipy import stats
from scipy.special import gammaln, logsumexp


def _daily_masses(beta, gamma, rho, days):
    def slope(y):
        infections = beta * y[0] * y[1]
        return np.array([-infections, infections - gamma * y[1]])

    y, path, step = np.array([np.ones_like(rho), rho]), [np.ones_like(rho)], 0.25
    for _ in range(days):
        for _ in range(4):
            first = slope(y)
            second = slope(y + step / 2 * first)
            third = slope(y + step / 2 * second)
            y = y + step / 6 * (first + 2 * second + 2 * third + slope(y + step * third))
        path.append(y[0])
    return np.maximum(-np.diff(path, axis=0).T, 1e-300)


def _log_likelihood(counts, masses):
    """With the expected total (flat in its logarithm) and `cv` summed out, on a grid for Baltimore."""
    shares, terms = masses / masses.sum(1, keepdims=True), []
    for total in counts.sum() * np.exp(np.linspace(-0.36, 0.36, 11)):
        for cv in np.geomspace(0.3, 0.8, 10):
            shape, odds = cv**-2, total * shares * cv**2
            value = np.log(odds) @ counts - np.log1p(odds) @ (counts + shape)
            constant = (gammaln(counts + shape) - gammaln(shape)).sum()
            terms.append(value + constant + stats.expon(scale=1 / 3).logpdf(cv) + np.log(cv))
    return logsumexp(terms, axis=0)


def weighted_r0(counts, lows, highs, peak_day):
    """Values of R0 and their weights, from evenly spread points in a box.

    The box's sides are log(R0 - 1), the log growth rate, and log rho less what makes the curve peak at about
    `peak_day`. Also gives the weight in the box's outer 2%, which must be negligible.
    """
    unit = stats.qmc.Sobol(3, seed=0).random(2**14)
    excess, growth, offset = np.exp(stats.qmc.scale(unit, lows, highs)).T
    r0, gamma = 1 + excess, growth / excess
    rho = offset * (excess / r0) ** 2 * np.exp(-growth * peak_day)
    spread = np.sqrt(np.cov(np.arange(len(counts)), aweights=counts, ddof=0) + 1 / 12)
    log_weights = (
        _log_likelihood(counts, _daily_masses(r0 * gamma, gamma, rho, len(counts)))
        + stats.norm(0.7, 1).logpdf(np.log(r0))
        + stats.norm(np.log(2 / spread), 1.25).logpdf(np.log(gamma))
        + stats.norm(-8, 3.5).logpdf(np.log(rho))
        + np.log(excess / r0)
    )
    weights = np.exp(log_weights - logsumexp(log_weights))
    return r0, weights, weights[(np.abs(unit - 0.5) > 0.48).any(1)].sum()
