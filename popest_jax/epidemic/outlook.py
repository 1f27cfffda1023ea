"""The course of the outbreak: the reproduction number, the forecast, the peak and the end."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.epidemic.dynamics import change_names
from popest_jax.epidemic.estimation import Estimation
from popest_jax.epidemic.randomness import Track, follow, path_draws, track_size
from popest_jax.epidemic.series import Series
from popest_jax.epidemic.settings import Settings
from popest_jax.epidemic.target import Target
from popest_jax.inference.diagnostics import summarise
from popest_jax.results import Estimate

Paths = Float[np.ndarray, "draw interval"]
Arrays = Mapping[str, np.ndarray]

_PATHS = 400
_FORECAST_PATHS = 1000
_FORECASTS_PER_PATH = 4
# After the forecast come intervals of growing length, up to this multiple of the time so far.
_TAIL_INTERVALS = 32
_HORIZON = 30.0


@dataclasses.dataclass(frozen=True, eq=False)
class Outlook:
    """`totals` has `final_size`, `attack_rate` and, on the data's clock, `peak_time`."""

    tables: Mapping[str, pd.DataFrame]
    totals: Mapping[str, Estimate]
    forecasts: Paths


_NONE = Outlook({}, {}, np.zeros((0, 0)))


def noisy_counts(means: Any, variances: Any, generator: np.random.Generator) -> np.ndarray:
    """Poisson counts whose means have gamma noise with these variances."""
    means = np.clip(means, 1e-30, 1e15)
    shapes = means**2 / np.maximum(variances, 1e-12 * means**2)
    return generator.poisson(np.minimum(generator.gamma(shapes, means / shapes), 1e18)).astype(float)


def limits(draws: Paths, level: float) -> dict[str, np.ndarray]:
    """Each is one of the draws, so that limits for counts are whole numbers."""
    tail = (1 - level) / 2
    found = np.quantile(draws, [0.5, tail, 1 - tail], axis=0, method="nearest")
    return dict(zip(("estimate", "lower", "upper"), found, strict=True))


def track_for(target: Target, series: Series, ahead: Float[np.ndarray, " interval"]) -> tuple[Track, Any]:
    """The series followed by intervals of these lengths, and their weekdays."""
    edges = np.append(series.edges, series.edges[-1] + np.cumsum(ahead))
    padding = track_size(target, len(ahead)) - len(series.counts)
    counts, observed = (
        np.pad(part, (0, padding)) for part in (np.nan_to_num(series.counts), series.reported * 1.0)
    )
    future = np.pad(np.ones(len(ahead)), (len(series.counts), padding - len(ahead)))
    edges = np.pad(edges, (0, padding - len(ahead)), "edge")
    track: Any = (edges, target.counted.grid.changes, counts, observed, future)
    weekdays = series.weekdays(edges) if target.coordinates.weekday else None
    return Track(target.model.dynamics, *track), weekdays


def future_track(target: Target, series: Series, forecast: int) -> tuple[Track, Any]:
    longest = _HORIZON * series.edges[-1] / 5
    tail = np.geomspace(series.step, max(longest, series.step), _TAIL_INTERVALS)
    return track_for(target, series, np.append(np.full(forecast, series.step), tail))


def outlook(found: Estimation, series: Series, settings: Settings, generator: np.random.Generator) -> Outlook:
    """Empty when the rates are too open to follow."""
    if not found.determined:
        return _NONE
    target, past = found.target, len(series.counts)
    track, weekdays = future_track(target, series, settings.forecast)
    wanted = min(_FORECAST_PATHS if settings.forecast else _PATHS, len(found.sample["mass"]))
    sample = _rows(found.sample, np.linspace(0, len(found.sample["mass"]) - 1, wanted).astype(int))
    draws = path_draws(target, sample, weekdays, len(track.counts))
    draws["randomness"] = draws["randomness"] * settings.calibration
    draws["shock"] = generator.standard_normal(draws["shock"].shape)
    paths = follow(track, draws, ["mean", "variance", "cases", "state"])
    solved = np.isfinite(paths["state"]).all((1, 2)) & np.isfinite(sample["mass"]).all(1)
    if solved.mean() < 0.99:
        return _NONE
    sample, draws, paths = (_rows(part, solved) for part in (sample, draws, paths))
    edges = np.asarray(track.edges)[: past + settings.forecast + _TAIL_INTERVALS + 1]
    tables = {"reproduction": _reproduction(target, series, draws, paths["state"][:, :past], settings.level)}
    ahead = slice(past, past + settings.forecast)
    forecasts = _forecasts(draws, paths, ahead, generator)
    if settings.forecast:
        times = {series.clock: series.labels(edges[1:][ahead])}
        tables["forecast"] = pd.DataFrame(
            times | limits(forecasts, settings.level) | {"mean": forecasts.mean(0)}
        )
    totals = _totals(series, edges, sample, draws, paths, generator)
    return Outlook(
        tables, {name: summarise(values, settings.level) for name, values in totals.items()}, forecasts
    )


def _rows(arrays: Arrays, chosen: Any) -> dict[str, np.ndarray]:
    return {name: values[chosen] for name, values in arrays.items()}


def _totals(
    series: Series,
    edges: np.ndarray,
    sample: Arrays,
    draws: Arrays,
    paths: Arrays,
    generator: np.random.Generator,
) -> dict[str, np.ndarray]:
    past, widths = len(series.counts), np.diff(edges)
    future = slice(past, len(widths))
    so_far = sample["mass"][:, :past] / sample["seen"][:, None] * series.cases
    coming = (draws["N"] * draws["reporting"])[:, None] * paths["cases"][:, future]
    # Noise is independent from one usual interval to the next, so a long one holds relatively less.
    noise = ((draws["cv"][:, None] * coming) ** 2 * series.step / widths[future]).sum(1)
    final = series.cases + noisy_counts(coming.sum(1), noise, generator)
    return {
        "peak_time": series.origin + _peak_times(edges, np.hstack([so_far, coming]) / widths),
        "final_size": np.minimum(final, series.population or np.inf),
        "attack_rate": np.clip(1 - paths["state"][:, -1, 0], 0, 1),
    }


def _reproduction(
    target: Target, series: Series, draws: Mapping[str, np.ndarray], states: np.ndarray, level: float
) -> pd.DataFrame:
    dynamics, changes = target.model.dynamics, np.asarray(target.counted.grid.changes)
    params = {name: draws[name][:, None] for name in dynamics.names}
    for time, name in zip(changes, change_names(len(changes)), strict=True):
        params["beta"] = params["beta"] * np.where(series.edges[1:] > time, draws[name][:, None], 1.0)
    state = dict(zip(dynamics.compartments, np.moveaxis(states, -1, 0), strict=True))
    values = np.broadcast_to(dynamics.reproduction(state, params), states.shape[:2])
    return pd.DataFrame({series.clock: series.labels(series.edges[1:]), **limits(values, level)})


def count_moments(draws: Arrays, paths: Arrays, chosen: slice) -> tuple[Paths, Paths]:
    """The mean of each reported count, and its variance beyond the Poisson part, which a draw adds again."""
    reports = (draws["N"] * draws["reporting"])[:, None] * draws["pattern"][:, chosen]
    means = reports * paths["mean"][:, chosen]
    excess = np.maximum(reports**2 * paths["variance"][:, chosen] - draws["reporting"][:, None] * means, 0.0)
    return means, excess + draws["cv"][:, None] ** 2 * (means**2 + excess)


def _forecasts(draws: Arrays, paths: Arrays, ahead: slice, generator: np.random.Generator) -> Paths:
    means, variances = (
        np.tile(part, (_FORECASTS_PER_PATH, 1)) for part in count_moments(draws, paths, ahead)
    )
    return noisy_counts(means, variances, generator)


def _peak_times(edges: Float[np.ndarray, " edge"], rates: Paths) -> Float[np.ndarray, " draw"]:
    """Where the slope, taken between the middles of the intervals, passes through zero at the highest."""
    middles, rows, top = (edges[:-1] + edges[1:]) / 2, np.arange(len(rates)), np.argmax(rates, 1)
    inner = np.clip(top, 1, len(middles) - 2)
    slopes, places = np.diff(rates) / np.diff(middles), (middles[:-1] + middles[1:]) / 2
    rise, fall = slopes[rows, inner - 1], slopes[rows, inner]
    share = rise / np.maximum(rise - fall, 1e-300)
    crossing = places[inner - 1] + np.clip(share, 0, 1) * (places[inner] - places[inner - 1])
    return np.where(top == 0, 0.0, np.where(top == inner, crossing, np.inf))
