"""Susceptible, infectious, removed (Kermack and McKendrick 1927).

ds/dt = -beta s i,    di/dt = beta s i - gamma i
"""

from typing import Any

from popest_jax.epidemic.models.base import Dynamics, Named


class SIR(Dynamics):
    """Susceptible, infectious, removed."""

    name = "sir"
    process = "sellke"

    def flows(self, y: Named, p: Named) -> Named:
        return {"s->i": p["beta"] * y["s"] * y["i"], "i->": p["gamma"] * y["i"]}

    def reproduction(self, y: Named, p: Named) -> Any:
        return p["beta"] * y["s"] / p["gamma"]
