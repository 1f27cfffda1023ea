"""SIR with a latent stage. The data count onsets, the moves from `e` to `i`.

ds/dt = -beta s i,    de/dt = beta s i - sigma e,    di/dt = sigma e - gamma i
"""

from typing import Any

from popest_jax.epidemic.models.base import Dynamics, Named, Parameter


class SEIR(Dynamics):
    """SIR with a latent stage."""

    name = "seir"
    parameters = {"sigma": Parameter(typical=0.5, period="latent_period")}  # noqa: RUF012
    counted = "e->i"
    stages = ("gamma", "sigma")
    process = "sellke"

    def flows(self, y: Named, p: Named) -> Named:
        return {"s->e": p["beta"] * y["s"] * y["i"], "e->i": p["sigma"] * y["e"], "i->": p["gamma"] * y["i"]}

    def reproduction(self, y: Named, p: Named) -> Any:
        return p["beta"] * y["s"] / p["gamma"]
