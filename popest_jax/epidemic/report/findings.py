"""What fitting hands to the report."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.models.base import Dynamics
from popest_jax.results import Estimate

Paths = Float[np.ndarray, "draw interval"]
Values = dict[str, Float[np.ndarray, " draw"]]

WEEKDAYS = tuple(f"weekday_{day}" for day in range(1, 8))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Estimation:
    """One model's parameters on one series.

    Attributes:
        values: draws of the filter's parameters, over the uncertainty. None if the data leave it unbounded.
        posterior: for `Result.posterior`.
        vague: the quantities that the data alone do not decide.
        problem: why the fit did not converge, if it did not.
        terms: each reported count's normalised log density, for every `thinning`-th posterior draw.
        evidence: the log marginal likelihood, and its standard error.
    """

    dynamics: Dynamics
    drifting: bool
    estimates: Mapping[str, Estimate]
    values: Values | None
    log_likelihood: float
    size: int
    posterior: Mapping[str, np.ndarray] = dataclasses.field(default_factory=dict)
    vague: Sequence[str] = ()
    problem: str | None = None
    notes: Sequence[str] = ()
    details: Mapping[str, object] = dataclasses.field(default_factory=dict)
    terms: Paths | None = None
    replicates: Paths | None = None
    thinning: int = 1
    evidence: tuple[float, float] | None = None


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Outlook:
    """The course of the outbreak, as draws.

    Attributes:
        now: `R_now` and `growth_rate`.
        reproduction: R at the end of each interval, given all the counts.
        expected: for each stream, its counts without their noise, and `scattered` with it.
        replicates: counts drawn from each interval's prediction by the intervals before it.
        edges: of the forecast's intervals. `forecasts` has each stream's counts in them.
        totals: `final_size`, `attack_rate` and, since time zero, `peak_time`.
        nowcast: each interval's count once all its reports are in.
    """

    now: Values
    reproduction: Paths
    expected: Sequence[Paths]
    scattered: Sequence[Paths]
    replicates: Paths
    edges: Float[np.ndarray, " edge"]
    forecasts: Sequence[Paths]
    totals: Values
    nowcast: Paths | None
    completeness: Float[np.ndarray, " interval"] | None
