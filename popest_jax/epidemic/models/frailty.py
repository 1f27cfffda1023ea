"""SIR in which susceptibility is gamma distributed, with mean 1 and standard deviation `nu`.

The most susceptible go first. After the cumulative pressure H, those left have the mean susceptibility
1 / (1 + nu^2 H) = s^(nu^2):

ds/dt = -beta s i / (1 + nu^2 H),    di/dt = -ds/dt - gamma i,    dH/dt = beta i
"""

from typing import Any

from popest_jax.epidemic.models.base import Dynamics, Named, Parameter


class Frailty(Dynamics):
    """SIR with gamma-distributed susceptibility."""

    name = "frailty"
    parameters = {"nu": Parameter(prior="HalfNormal(1)", typical=1.0)}  # noqa: RUF012
    heterogeneity = "nu"
    process = "sellke"

    def flows(self, y: Named, p: Named) -> Named:
        pressure = p["beta"] * y["i"]
        infections = pressure * y["s"] / (1 + p["nu"] ** 2 * y["H"])
        return {"s->i": infections, "i->": p["gamma"] * y["i"], "H": pressure}

    def reproduction(self, y: Named, p: Named) -> Any:
        return p["beta"] * y["s"] / p["gamma"] / (1 + p["nu"] ** 2 * y["H"])
