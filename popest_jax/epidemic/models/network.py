"""SIR on a Poisson random graph. The curve is SIR's, and only the randomness differs.

beta = degree * contact_rate,    gamma = contact_rate + removal_rate
"""

import math
from typing import Any

from popest_jax.epidemic.models.base import Dynamics, Named
from popest_jax.errors import InputError


class Network(Dynamics):
    """SIR on a Poisson random graph with this mean degree."""

    name = "network"
    process = "graph"

    def __init__(self, degree: float | None = None) -> None:
        self.degree, self.largest_r0 = degree, degree or math.inf

    def flows(self, y: Named, p: Named) -> Named:
        return {"s->i": p["beta"] * y["s"] * y["i"], "i->": p["gamma"] * y["i"]}

    def reproduction(self, y: Named, p: Named) -> Any:
        return p["beta"] * y["s"] / p["gamma"]

    def noise(self, p: Named) -> Named:
        # Infectiousness also fades as contacts are used up, and that part is not random.
        contact_rate = p["beta"] / self.largest_r0
        return {"i->": abs(p["gamma"] - contact_rate) / (p["gamma"] + contact_rate)}

    def removal_rate(self, p: Named) -> Any:
        if self.degree is None:
            raise InputError(
                "Removal times in a network need its mean degree. Give --degree, or --model sir."
            )
        return p["gamma"] - p["beta"] / self.degree

    def derived(self, p: Named) -> Named:
        if self.degree is None:
            return {}
        return {"contact_rate": p["beta"] / self.degree, "removal_rate": self.removal_rate(p)}

    def notes(self) -> list[str]:
        same = (
            "Counts cannot tell the network model from SIR: they follow the same curve. Here beta is "
            "the mean degree times the rate per contact, and gamma is the rate "
            "per contact plus the removal rate."
        )
        widest = "Without --degree the epidemic is taken to be as random as SIR, the most that a network can."
        return [same, widest] if self.degree is None else [same]

    def with_degree(self, degree: float | None) -> Dynamics:
        return Network(degree)

    @property
    def periods(self) -> dict[str, str]:
        return {}
