"""A series laid out for the filter, as `fit` lays it out."""

import inspect

import numpy as np

from popest_jax import epidemic
from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.fitting import posterior
from popest_jax.epidemic.fitting.estimation import Job, prepare
from popest_jax.epidemic.options import checked_options

DEFAULTS = {name: value.default for name, value in inspect.signature(epidemic.fit).parameters.items()}


def job(counts, population=None, streams=(), **options):
    edges, counts = np.arange(len(counts) + 1.0), np.asarray(counts, float)
    series = Series(edges, counts, 0.0, 1.0, False, population=population, streams=dict(streams), unit="day")
    return Job(series, checked_options(DEFAULTS | {"population": population} | options))


def posed(counts, **options):
    one = job(counts, **options)
    parameters, reporting, _ = prepare(one, one.options.models[0])
    return posterior.pose(parameters, reporting, one.options), reporting
