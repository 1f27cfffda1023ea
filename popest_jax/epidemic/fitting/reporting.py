"""How a series was reported, laid out for the filter: its intervals, weekday factors and completeness."""

import dataclasses

import numpy as np
from jaxtyping import Float
from scipy.special import logit

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.fitting.delays import Delay, estimate_delay
from popest_jax.epidemic.fitting.parameters import Parameters
from popest_jax.epidemic.fitting.weekdays import Pattern, weekly_pattern
from popest_jax.epidemic.models.stages import Chain
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.solvers.filtering import Course
from popest_jax.epidemic.solvers.state_space import System, Track

Edges = Float[np.ndarray, " edge"]

_SHORTEST = 128
_COMPLETE = 40.0  # As log odds.


@dataclasses.dataclass(frozen=True, eq=False)
class Reporting:
    """`patterns` has each stream's weekday factors, and `constants` the filter's known parameters."""

    series: Series
    system: System
    patterns: tuple[Pattern | None, ...]
    delay: Delay | None
    constants: dict[str, float]
    changes: Float[np.ndarray, " change"]

    @property
    def size(self) -> int:
        """The padded length. Series that share it share their compiled programs."""
        return max(_SHORTEST, 1 << (len(self.series.counts) - 1).bit_length())

    def past(self) -> Course:
        """The series itself."""
        series, delay = self.series, self.delay
        counts = np.column_stack([series.counts, *series.streams.values()])
        highs = counts if series.highs is None else np.column_stack([series.highs, counts[:, 1:]])
        ones = np.ones(len(counts))
        factors = np.column_stack([ones if found is None else found.factors for found in self.patterns])
        track = self._blank(series.edges)._replace(
            counts=np.nan_to_num(counts), highs=np.nan_to_num(highs), observed=np.isfinite(counts) * 1.0
        )
        if series.imported is not None:
            # They were infected, and began to infect, one delay before the date that they carry.
            totals = np.append(0, np.cumsum(series.imported))
            arrived = np.interp(series.edges + self.constants["lag"], series.edges, totals)
            track = track._replace(imports=np.diff(arrived) / series.lengths)
        if delay:
            factors[:, 0] *= delay.dated
            extra = delay.noise[:, None] * (np.arange(counts.shape[1]) == 0)
            track = track._replace(
                log_odds=logit(delay.completeness), log_odds_error=delay.error, extra_noise=extra
            )
        return self._padded(track._replace(factors=factors))

    def future(self, edges: Edges) -> Course:
        """At most `size` intervals, with counts to be drawn. Imports go on at their rate of late."""
        series, weekdays = self.series, self.series.weekdays(edges)
        factors = np.column_stack(
            [weekdays @ (np.ones(7) if found is None else found.latest) for found in self.patterns]
        )
        track = self._blank(edges)._replace(factors=factors)
        # Noise is independent from one usual interval to the next, so a long one holds relatively less.
        track = track._replace(noise=track.noise * np.minimum(series.step / np.diff(edges), 1)[:, None])
        if series.imported is not None:
            soon = edges[:-1] < series.edges[-1] + 28 * series.step
            track = track._replace(imports=soon * series.imported[-14:].sum() / series.lengths[-14:].sum())
        return self._padded(track)

    def _blank(self, edges: Edges) -> Track:
        zeros, streams = np.zeros(len(edges) - 1), np.zeros((len(edges) - 1, len(self.patterns)))
        none = dict.fromkeys(("counts", "highs", "extra_noise"), streams)
        none |= dict.fromkeys(("log_odds_error", "imports"), zeros)
        ones = dict.fromkeys(("observed", "factors", "noise"), streams + 1)
        return Track(edges[:-1], np.diff(edges), log_odds=zeros + _COMPLETE, **none, **ones)

    def _padded(self, track: Track) -> Course:
        used = len(track.lengths)
        padded = (np.concatenate([part, np.zeros((self.size - used, *part.shape[1:]))]) for part in track)
        return Course(Track(*padded), np.array(used), self.changes)


def describe_reporting(series: Series, parameters: Parameters, options: Options) -> Reporting:
    """Weekday factors are sought under drifting transmission, and otherwise only when asked for."""
    delay = estimate_delay(series)
    wanted = parameters.drifting if options.weekday is None else options.weekday
    settled = (
        series.typical
        if delay is None
        else np.where(delay.completeness > 0.8, series.typical / delay.completeness, np.nan)
    )
    patterns = tuple(
        weekly_pattern(counts, series.edges, series.weekdays(series.edges), bool(options.weekday))
        if wanted and series.has_weekdays
        else None
        for counts in (settled, *series.streams.values())
    )
    constants, stages = {"lag": options.delay[0] if options.delay else 0.0}, []
    for stream, moments in enumerate([options.delay, *options.streams.values()]):
        chain = Chain.matching(*moments) if moments else None
        stages.append(chain.length + 1 if chain else 0)
        if chain:
            constants |= {f"last rate {stream}": chain.last_rate}
            constants |= (
                {f"rate {stream}": chain.rate, f"entering {stream}": chain.entering} if chain.length else {}
            )
    for stream, counts in enumerate(series.streams.values(), start=1):
        constants[f"ratio {stream}"] = (np.nansum(counts) + 0.5) / np.nansum(series.typical)
    plain = not (parameters.drifting or series.prevalence or stages[0] or delay or patterns[0])
    exhaustive = plain and bool(series.population) and "reporting" not in parameters.priors
    exhaustive = exhaustive and parameters.fixed.get("reporting", 1) == 1
    system = System(
        parameters.dynamics,
        parameters.drifting,
        tuple(stages),
        series.prevalence,
        series.highs is not None,
        exhaustive,
    )
    return Reporting(series, system, patterns, delay, constants, parameters.changes)
