"""From the chosen parameters and the series to the density of one deterministic curve."""

import math

import numpy as np

from popest_jax.epidemic.fitting.curve.coordinates import Coordinates
from popest_jax.epidemic.fitting.curve.target import Target
from popest_jax.epidemic.fitting.parameters import Parameters
from popest_jax.epidemic.fitting.priors import prior_for
from popest_jax.epidemic.fitting.reporting import Reporting
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.solvers.likelihood import Model, Observations


def build_target(parameters: Parameters, reporting: Reporting, options: Options) -> Target:
    """The density of these parameters, given the series."""
    series, model = reporting.series, parameters.dynamics
    keys = {name: "total" if name in ("N", "reporting") else name for name in parameters.priors}
    floors = {"cv": math.log(0.5 / math.sqrt(np.nanmax(series.typical)))}
    floors |= {model.heterogeneity: math.log(0.2)} if model.heterogeneity else {}
    coordinates = Coordinates(
        priors={keys[name]: prior_for(stated) for name, stated in parameters.priors.items() if stated},
        fixed={name: np.log(value) for name, value in parameters.fixed.items()},
        log_r0_range=np.array([math.log(end) if end else -math.inf for end in parameters.r0_range]),
        floors={name: np.float64(value) for name, value in floors.items()},
        log_unit=np.log(2 / series.spread),
        total_sharpness=np.clip(np.sqrt(series.cases) / 2, 8, 500),
        names=tuple(keys.values()),
        stages=model.stages,
        heterogeneity=model.heterogeneity,
        changes=len(parameters.changes),
        weekday=bool(options.weekday),
        shape_only=series.population is None or "total" in keys.values(),
    )
    shared = {"population": series.population, "changes": parameters.changes}
    data = Observations.from_counts(
        series.edges,
        series.counts,
        weekdays=series.weekdays(series.edges) if options.weekday else None,
        highs=series.highs,
        completeness=reporting.delay and reporting.delay.completeness * reporting.delay.dated,
        **shared,
    )
    bins = None
    if series.times is not None:
        onsets, periods, censored = series.times
        data, bins = (
            Observations.from_times(
                onsets, end=series.edges[-1], periods=periods, censored=censored, **shared
            ),
            data,
        )
    sampled, share = options.method == "nuts", parameters.priors.get("reporting")
    complete = share.complete if sampled and share else 0.0
    return Target(
        Model(model, parameters.noise), coordinates, data, bins, np.float64(sampled), np.float64(complete)
    )
