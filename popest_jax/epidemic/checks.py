"""Does the model fit? Replicates of the series, and one-step-ahead residuals."""

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.epidemic.estimation import Estimation
from popest_jax.epidemic.outlook import Paths, count_moments, future_track, limits, noisy_counts
from popest_jax.epidemic.randomness import follow, path_draws
from popest_jax.epidemic.series import Series
from popest_jax.epidemic.settings import Settings

MISFIT = "The model does not fit this series"

_REPLICATES = 1000
_PLAIN_P = 0.003
# With many intervals even a trifle is significant, so a misfit must be large as well.
_PLAIN_DISPERSION = 2.0
_PLAIN_CORRELATION = 0.3


def replicates(found: Estimation, series: Series, generator: np.random.Generator) -> Paths:
    """Counts that the fitted curve and its reporting noise might have given, one row per kept draw."""
    means = np.nan_to_num(found.sample["expected"][:, : len(series.counts)])
    cv = np.exp(found.sample["log/cv"])[:, None] if "log/cv" in found.sample else 0.0
    return noisy_counts(means, (cv * means) ** 2, generator)


def fitted_table(found: Estimation, series: Series, replicated: Paths, level: float) -> pd.DataFrame:
    expected = limits(np.nan_to_num(found.sample["expected"][:, : len(series.counts)]), level)
    predicted = limits(replicated, level)
    columns = {"start": series.labels(series.edges[:-1]), series.clock: series.labels(series.edges[1:])}
    bands = {"predicted_lower": predicted["lower"], "predicted_upper": predicted["upper"]}
    return pd.DataFrame(columns | {"cases": series.counts, **expected, **bands})


def check_table(
    found: Estimation, series: Series, settings: Settings, replicated: Paths, generator: np.random.Generator
) -> pd.DataFrame:
    """Each statistic of the data beside its replicates. `p_value` is the share of those at least as large."""
    counts = np.vstack([series.counts, replicated])[:, series.reported]
    statistics = {"total": counts.sum(1), "largest count": counts.max(1), "zeros": (counts == 0).sum(1)}
    residuals = _residuals(found, series, settings, generator)

    def lagged(lag: int) -> np.ndarray:
        return (residuals[:, lag:] * residuals[:, :-lag]).sum(1) / (residuals**2).sum(1)

    statistics["dispersion"] = (residuals**2).sum(1) / series.reported.sum()
    statistics["serial correlation"] = (lagged(1) + lagged(2)) / 2
    if series.step == 1 and len(series.counts) >= 21 and (np.diff(series.edges) == 1).all():
        statistics["weekly pattern"] = lagged(7) - (lagged(3) + lagged(4)) / 2
    rows = {
        name: {
            "observed": values[0],
            **limits(values[1:], settings.level),
            "p_value": np.mean(values[1:] >= values[0]),
        }
        for name, values in statistics.items()
    }
    return (
        pd.DataFrame.from_dict(rows, orient="index")
        .rename(columns={"estimate": "replicated"})
        .rename_axis("statistic")
    )


def _residuals(
    found: Estimation, series: Series, settings: Settings, generator: np.random.Generator
) -> Float[np.ndarray, "series interval"]:
    """Of the data and then of replicates, against predictions that allow for the epidemic's randomness."""
    (track, weekdays), past = future_track(found.target, series, settings.forecast), len(series.counts)
    draw = path_draws(found.target, found.peak, weekdays, len(track.counts))
    path = follow(track, draw, ["mean", "variance"])
    means, noise = np.nan_to_num(count_moments(draw, path, slice(past)))
    replicated = noisy_counts(np.tile(means, (_REPLICATES, 1)), noise, generator)
    # Square roots tame the skew of small counts.
    roots = np.sqrt(np.vstack([np.nan_to_num(series.counts), replicated]) + 3 / 8)
    return (roots - roots[1:].mean(0)) / np.maximum(roots[1:].std(0), 0.3) * series.reported + 1e-12


def misfit_notes(checks: pd.DataFrame, found: Estimation) -> list[str]:
    def plain(name: str, least: float) -> bool:
        return (
            name in checks.index and checks["p_value"][name] < _PLAIN_P and checks["observed"][name] > least
        )

    notes = []
    if plain("serial correlation", _PLAIN_CORRELATION):
        notes.append(
            f"{MISFIT}: the counts run above and below the curve for long stretches "
            f"(serial correlation {checks['observed']['serial correlation']:.2f}), "
            "so the intervals are too narrow. "
            "Look at the plot, and try --change, another --model, or one wave at a time."
        )
    if plain("dispersion", _PLAIN_DISPERSION * checks["replicated"]["dispersion"]):
        remedy = (
            "Look for outliers."
            if found.target.model.noise == "overdispersed"
            else "Use counts with --noise overdispersed."
        )
        ratio = checks["observed"]["dispersion"] / checks["replicated"]["dispersion"]
        notes.append(
            f"{MISFIT}: the counts vary {ratio:.3g} times as much as it allows, "
            f"so the intervals are too narrow. {remedy}"
        )
    if plain("weekly pattern", _PLAIN_CORRELATION) and not found.target.coordinates.weekday:
        notes.append(
            "The counts follow the days of the week, which the model does not. --weekday allows for that."
        )
    return notes
