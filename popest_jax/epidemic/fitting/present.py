"""R and the growth rate now, from draws of the state at the last observed time."""

import math

import numpy as np
from jaxtyping import Float

from popest_jax.epidemic.fitting.outlook import Followed
from popest_jax.epidemic.fitting.posterior import REPEATS
from popest_jax.epidemic.fitting.reporting import Reporting
from popest_jax.epidemic.models.base import Dynamics, Named, change_names
from popest_jax.epidemic.models.stages import generation_moments
from popest_jax.epidemic.report.findings import Values
from popest_jax.epidemic.solvers.state_space import Belief, System

_DOUBLINGS = 9
# The share of the trend's uncertainty that enters the growth rate's. With none, its intervals miss one
# simulated rate in eight; with all, they never miss and seldom tell a rise from a fall.
_TREND_DOUBT = 0.5


def present(reporting: Reporting, past: Followed, generator: np.random.Generator) -> Values:
    """`REPEATS` draws of each for every draw of the parameters, the whole set following itself."""
    system, belief, time = reporting.system, past.belief, float(reporting.series.edges[-1])
    model, y = system.dynamics, _states(system, belief, generator)
    p = {name: np.tile(values, REPEATS) for name, values in past.values.items()}
    steps = math.prod(p[name] for name in change_names(len(reporting.changes)))
    p |= {"beta": p["beta"] * np.exp(y.get("z", 0.0)) * steps, "time": np.asarray(time)}
    mean, variance = generation_moments(model, p)
    reproduction, rates, moment = np.asarray(model.reproduction(y, p)), _rates(model, y, p), 1e-4 * mean
    soon = {name: y[name] + moment * rate for name, rate in zip(model.compartments, rates, strict=True)}
    later = np.asarray(model.reproduction(soon, p | {"time": time + moment}))
    trend = np.log((later.clip(0) + 1e-30) / (reproduction + 1e-30)) / moment
    if system.drifting:
        expected = np.tile(belief.mean[system.rows.index("w")], REPEATS)
        trend += (expected + _TREND_DOUBT * (y["w"] - expected)) / p["timescale"]
    # New infections follow R at once, and so outrun the number infected while R is rising.
    growth = _settled_growth(model, y, p) + trend * (1 + variance / mean**2) / 2
    return {"R_now": reproduction + 0 * growth, "growth_rate": growth}


def _states(system: System, belief: Belief, generator: np.random.Generator) -> Values:
    """Draws of the rows that R can depend on, and the means of the rest."""
    names = [name for name in system.rows if not name.startswith(("stage ", "delay ", "count ", "share "))]
    rows = [system.rows.index(name) for name in names]
    mean, people = np.asarray(belief.mean), system.people[rows] > 0
    scale = np.where(people, np.abs(mean[rows]) + 1e-100, 1.0).T
    covariance = np.asarray(belief.covariance)[np.ix_(rows, rows)].T / scale[:, None] / scale[:, :, None]
    spread = np.sqrt(np.abs(np.diagonal(covariance, axis1=1, axis2=2))) + 1e-30
    values, vectors = np.linalg.eigh(covariance / spread[:, None] / spread[:, :, None])
    factors = spread[:, :, None] * vectors * np.sqrt(values.clip(0))[:, None]
    shocks = (
        (factors @ generator.standard_normal((*spread.shape, REPEATS)))
        .transpose(1, 2, 0)
        .reshape(len(rows), -1)
    )
    centres = np.tile(mean[rows], REPEATS)
    drawn = np.where(people, centres * np.exp(shocks.clip(-2, 2)), centres + shocks)
    return dict(zip(system.rows, np.tile(mean, REPEATS), strict=True)) | dict(zip(names, drawn, strict=True))


def _rates(model: Dynamics, y: Named, p: Named) -> Float[np.ndarray, "compartment draw"]:
    flows = model.flows(y, p)
    rates = np.array([np.broadcast_to(flows[key], p["beta"].shape) for key in model.effects])
    return np.array(list(model.effects.values())).T[:-1] @ rates


def _settled_growth(model: Dynamics, y: Named, p: Named) -> Float[np.ndarray, " draw"]:
    """The rate at which the infected would come to grow if R stayed as it is: their dominant eigenvalue."""
    infected, rows = model.infected, model.compartments.index
    free = {**y, **dict.fromkeys(infected, 0 * p["beta"])}
    base = _rates(model, free, p)
    columns = [
        (_rates(model, free | {name: 1e-7}, p) - base)[list(map(rows, infected))] / 1e-7 for name in infected
    ]
    jacobian = np.array(columns).T
    shift = 2 * np.abs(np.diagonal(jacobian, axis1=1, axis2=2)).max(1) + p["gamma"]
    power = step = np.eye(len(infected)) + jacobian / shift[:, None, None]
    for _ in range(_DOUBLINGS * (len(infected) > 1)):
        power = power @ power
        power /= power[:, :1, :1]
    return shift * (np.sum(step[:, 0] * power[:, :, 0], 1) / power[:, 0, 0] - 1)
