"""Forecasts as the forecast hubs take and score them."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.epidemic.report.findings import Paths
from popest_jax.inference.quantiles import quantiles

HUB_LEVELS = np.array([0.01, 0.025, *np.round(np.arange(1, 20) / 20, 2), 0.975, 0.99])


def weighted_interval_score(
    draws: Paths, observed: Float[np.ndarray, " interval"]
) -> Float[np.ndarray, " interval"]:
    """Bracher, Ray, Gneiting and Reich (2021): twice the mean quantile loss. Lower is better."""
    misses, levels = observed - quantiles(draws, HUB_LEVELS), HUB_LEVELS[:, None]
    return 2 * np.maximum(levels * misses, (levels - 1) * misses).mean(0)


def naive_forecast(
    past: Float[np.ndarray, " interval"], lag: int, ahead: int, generator: np.random.Generator
) -> Paths:
    """The count `lag` intervals before, spread by a random walk of such changes so far, of either sign."""
    known = pd.Series(past).ffill().bfill().to_numpy()
    changes = known[lag:] - known[:-lag]
    steps = generator.choice(np.append(changes, -changes), (2000, -(-ahead // lag), lag))
    return np.maximum(known[-lag:] + steps.cumsum(1), 0).reshape(2000, -1)[:, :ahead]
