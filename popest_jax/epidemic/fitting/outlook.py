"""The outbreak under draws of the parameters: its past, the nowcast, the forecast and its end."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float
from scipy.special import expit, logit, ndtri

from popest_jax.epidemic.fitting.posterior import REPEATS
from popest_jax.epidemic.fitting.reporting import Edges, Reporting
from popest_jax.epidemic.models.stages import generation_moments
from popest_jax.epidemic.report.findings import Outlook, Paths, Values
from popest_jax.epidemic.solvers import filtering, smoothing
from popest_jax.epidemic.solvers.filtering import Course
from popest_jax.epidemic.solvers.importance import BATCH
from popest_jax.epidemic.solvers.state_space import Belief, System
from popest_jax.epidemic.solvers.updating import Prediction

_TAIL = 32  # Intervals followed at a time, past the forecast.
_CHECKED = 256
_RUNAWAY = 20.0  # A logarithm in the state gets this far only when the steps have lost it.
_BAND_DRAWS = 1000


class Followed(NamedTuple):
    """The last belief, and the predictions as (interval, stream, draw), for draws of the parameters."""

    values: Values
    belief: Belief
    predictions: Prediction

    def sound(self, system: System) -> Bool[np.ndarray, " draw"]:
        """Whether each draw's rates stayed slow enough for the steps to follow."""
        mean, covariance, logs = (
            np.asarray(self.belief.mean),
            np.asarray(self.belief.covariance),
            system.logs[:, 0] > 0,
        )
        reach = np.abs(mean[logs]) + np.sqrt(np.abs(np.diagonal(covariance).T[logs]))
        return np.asarray(np.isfinite(covariance).all((0, 1)) & (reach < _RUNAWAY).all(0))

    def take(self, draws: slice | np.ndarray) -> "Followed":
        """Some of the draws."""
        return jax.tree.map(lambda part: part[..., draws], self)

    def until(self, course: Course) -> "Followed":
        """Without the course's padding."""
        return self._replace(predictions=Prediction(*(part[: int(course.used)] for part in self.predictions)))


def noisy_counts(
    means: np.ndarray, variances: np.ndarray | float, generator: np.random.Generator
) -> np.ndarray:
    """Poisson counts whose means have gamma noise with these relative variances."""
    shapes = 1 / np.clip(variances + 0 * means, 1e-12, 1e6)
    rates = generator.gamma(shapes, means.clip(0, 1e15) / shapes)
    return generator.poisson(np.minimum(rates, 1e18)).astype(float)


def _blank(system: System, course: Course) -> tuple[Belief, np.ndarray]:
    rows, streams = len(system.rows), len(system.delays)
    belief = Belief(*map(np.zeros, ((rows, BATCH), (rows, rows, BATCH), (streams, BATCH), BATCH, BATCH)))
    return belief, np.zeros((len(course.track.lengths), streams, 3, BATCH))


def _follow(
    system: System, p: Values, course: Course, start: Belief | None, generator: np.random.Generator | None
) -> Followed:
    """Through the series, or from `start` into the future, a batch at a time."""
    count, used, parts = len(p["beta"]), int(course.used), []
    blank, shocks = _blank(system, course)
    for first in range(0, count, BATCH):
        chosen = np.arange(first, first + BATCH) % count
        values, belief = jax.tree.map(lambda part, chosen=chosen: part[..., chosen], (p, start))
        if generator:
            shocks[:used] = generator.standard_normal(shocks[:used].shape)
        belief, found = jax.device_get(
            filtering.follow(system, values, course, belief or blank, shocks, np.bool_(start is not None))
        )
        parts.append((belief, Prediction(*(part[:used] for part in found))))
    return Followed(p, *jax.tree.map(lambda *pieces: np.concatenate(pieces, -1)[..., :count], *parts))


def follow_past(reporting: Reporting, p: Values) -> Followed:
    """The filter's pass through the series."""
    return _follow(reporting.system, p, reporting.past(), None, None)


def _follow_future(
    reporting: Reporting, start: Followed, edges: Edges, generator: np.random.Generator
) -> Followed:
    """One future for each draw, over the intervals between these edges."""
    parts = []
    for first in range(0, max(len(edges) - 1, 1), reporting.size):
        course = reporting.future(edges[first : first + reporting.size + 1])
        start = _follow(reporting.system, start.values, course, start.belief, generator)
        parts.append(start.predictions)
    return start._replace(predictions=jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts))


def counts_ahead(reporting: Reporting, future: Followed) -> Float[np.ndarray, "stream draw interval"]:
    """A rare draw explodes faster than the steps can follow. It has then reached everyone."""
    counts = np.asarray(future.predictions.count)
    everyone = np.maximum(
        future.values["size"] * future.values["reporting"], np.nanmax(reporting.series.typical)
    )
    ratios = [1, *(100 * reporting.constants[f"ratio {stream}"] for stream in range(1, counts.shape[1]))]
    return np.fmin(counts, np.outer(ratios, everyone).round()).transpose(1, 2, 0)


def forecast_generator(seed: int) -> np.random.Generator:
    """The forecast's own randomness, so that it is the same alone, in a backtest and in a batch."""
    return np.random.default_rng([seed, 6])


def forecast(reporting: Reporting, past: Followed, edges: Edges, seed: int) -> Followed:
    """`REPEATS` futures for each draw of the parameters."""
    count = len(past.values["beta"])
    start = past._replace(predictions=Prediction(*(part[:0] for part in past.predictions)))
    start = start.take(np.arange(count * (REPEATS if len(edges) > 1 else 1)) % count)
    return _follow_future(reporting, start, edges, forecast_generator(seed))


def smoothing_batch(system: System, p: Values) -> Values:
    """The first draws, which are enough for a band."""
    chosen = np.arange(128 if len(system.rows) <= 8 else 48)
    return {name: values[chosen % len(values)] for name, values in p.items()}


def smoothed(system: System, p: Values, course: Course) -> tuple[jax.Array, jax.Array, smoothing.Trace]:
    """`smoothing.smooth` for the first draws."""
    return smoothing.smooth(system, smoothing_batch(system, p), course)


def compilers(reporting: Reporting, p: Values) -> list[Callable[[], object]]:
    """What compiles the two programs, for threads to call beside other work. `p` gives only names."""
    system, course, p = reporting.system, reporting.past(), {name: np.ones(BATCH) for name in p}
    following = filtering.follow.lower(system, p, course, *_blank(system, course), np.bool_(False))
    return [following.compile, smoothing.smooth.lower(system, smoothing_batch(system, p), course).compile]


def outlook(
    reporting: Reporting,
    past: Followed,
    future: Followed,
    edges: Edges,
    smooth: tuple[jax.Array, ...],
    now: Values,
    generator: np.random.Generator,
) -> Outlook:
    """From the filter's passes through the `past` and over these `edges`, and the smoother's."""
    used = len(reporting.series.counts)
    means, variances = (np.asarray(part)[:used].T for part in smooth[:2])
    reproduction, *expected = _bands(means, variances, generator)
    noise = past.predictions.noise[..., np.arange(_BAND_DRAWS) % len(means)].T.swapaxes(0, 1)
    checked = past.take(slice(_CHECKED)).predictions
    return Outlook(
        now=now,
        reproduction=reproduction,
        expected=expected,
        scattered=[noisy_counts(*pair, generator) for pair in zip(expected, noise, strict=True)],
        replicates=noisy_counts(*(np.asarray(part)[:, 0].T for part in checked[:2]), generator=generator),
        edges=edges,
        forecasts=list(counts_ahead(reporting, future)),
        totals=_totals(reporting, future, edges, means[:, 1], generator),
        nowcast=_nowcast(reporting, past, means[:, 1], variances[:, 1], generator),
        completeness=reporting.delay and reporting.delay.completeness,
    )


def _bands(means: Paths, variances: Paths, generator: np.random.Generator) -> Paths:
    """Draws of each quantity, from the smoother's moments of its logarithm under draws of the parameters."""
    scores = generator.permutation(ndtri((np.arange(_BAND_DRAWS) + 0.5) / _BAND_DRAWS))[:, None, None]
    sound = np.flatnonzero(np.isfinite(means + variances).all((1, 2)))
    chosen = np.resize(sound, _BAND_DRAWS)
    return np.exp(means[chosen] + np.sqrt(np.log1p(variances[chosen])).clip(0, 3) * scores).swapaxes(0, 1)


def _nowcast(
    reporting: Reporting, past: Followed, means: Paths, variances: Paths, generator: np.random.Generator
) -> Paths | None:
    """The counts so far, and Poisson counts of those still to be reported. `means` are of the log counts."""
    if (delay := reporting.delay) is None:
        return None
    late = delay.completeness < 0.9995
    draws, counts = np.arange(2000) % len(means), np.nan_to_num(reporting.series.counts)
    shares = expit(
        logit(delay.completeness[late]) + delay.error[late] * np.log(past.values["lateness"][draws, None])
    )
    spread = np.sqrt(np.log1p(variances[draws][:, late]))
    so_far = np.exp(means[draws][:, late] + spread * generator.standard_normal((len(draws), 1)))
    # A date's own count says how far it lies from the curve, as far as its share reported can be trusted.
    shape, trust = 1 / (past.predictions.noise[late, 0].T[draws] + 1e-6), 1 / (1 + delay.noise[late] * so_far)
    own = generator.gamma(shape + trust * counts[late], 1 / (shape + trust * so_far))
    odds, nowcast = shares / (1 - shares + 1e-9), np.tile(counts, (len(draws), 1))
    nowcast[:, late] += noisy_counts(
        so_far * own / odds, np.minimum(delay.noise[late] * odds**2, 1), generator
    )
    return nowcast


def _totals(
    reporting: Reporting, future: Followed, edges: Edges, log_counts: Paths, generator: np.random.Generator
) -> Values:
    """Follow the outbreak to its end. The final size is infinite in a draw that has not ended by then."""
    series, drifting = reporting.series, reporting.system.drifting
    future = future.take(slice(BATCH if drifting else 2 * BATCH))
    future = future._replace(values=future.values | {"introductions": 0 * future.values["beta"]})
    longest = max(
        float(np.median(generation_moments(reporting.system.dynamics, future.values)[0])), series.step
    )
    counts = counts_ahead(reporting, future)[0].T
    means = future.predictions.mean[:, 0]
    ended = np.zeros(1, bool)
    for turn in range(2 if drifting else 8):
        lengths = np.full(_TAIL, longest * 1.5**turn) if turn else np.geomspace(series.step, longest, _TAIL)
        more = edges[-1] + np.append(0, np.cumsum(lengths))
        future, edges = _follow_future(reporting, future, more, generator), np.append(edges, more[1:])
        counts = np.vstack([counts, counts_ahead(reporting, future)[0].T])
        means = np.vstack([means, future.predictions.mean[:, 0]])
        ended = (means[-1] < 0.02) | ((means[-1] < 2e-4 * series.cases) & (means[-1] < means[-4:-1].min(0)))
        if ended.all():
            break
    p, used = future.values, len(series.counts)
    attack = np.clip(1 - future.belief.mean[0], 0, 1)
    known = (
        series.cases
        if reporting.delay is None
        else np.nansum(series.counts / reporting.delay.completeness.clip(0.05))
    )
    final = attack * p["size"] * p["reporting"] if series.prevalence else known + counts.sum(0)
    final = np.where(ended, np.minimum(final, series.population or np.inf), np.inf)
    # The peak is that of the curve, without the days of the week or reports yet to come.
    track, all_edges = reporting.past().track, np.append(series.edges, edges[1:])
    curve = np.exp(log_counts) / (track.factors[:used, 0] * expit(track.log_odds[:used]))
    factors = series.weekdays(edges) @ (reporting.patterns[0].latest if reporting.patterns[0] else np.ones(7))
    rates = np.hstack([curve[np.arange(len(attack)) % len(curve)], means.T / factors])
    lengths = 1 if series.prevalence else np.diff(all_edges)
    peak = _peak_times(all_edges, np.nan_to_num(rates.clip(0, 1e30) / lengths))
    sound = np.isfinite(attack) & ~np.isnan(final)
    return {"peak_time": peak[sound], "final_size": final[sound], "attack_rate": attack[sound]}


def _peak_times(edges: Edges, rates: Paths) -> Float[np.ndarray, " draw"]:
    """Where the slope, taken between the middles of the intervals, passes through zero at the highest."""
    middles, rows, top = (edges[:-1] + edges[1:]) / 2, np.arange(len(rates)), np.argmax(rates, 1)
    inner = np.clip(top, 1, len(middles) - 2)
    slopes, places = np.diff(rates) / np.diff(middles), (middles[:-1] + middles[1:]) / 2
    rise, fall = slopes[rows, inner - 1], slopes[rows, inner]
    share = rise.clip(0) / (rise.clip(0) - fall.clip(None, 0) + 1e-300)
    crossing = places[inner - 1] + share * (places[inner] - places[inner - 1])
    return np.where(top == 0, 0.0, np.where(top == inner, crossing, np.inf))
