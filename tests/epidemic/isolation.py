"""SIR in which some of the infectious are found and isolated, and then infect 30% as much.

ds/dt = -beta s (i + 0.3 q),    di/dt = -ds/dt - (gamma + delta) i,    dq/dt = delta i - gamma q
"""

from popest_jax.epidemic.models.base import Dynamics, Parameter


class Isolation(Dynamics):
    name = "isolation"
    parameters = {"delta": Parameter(typical=0.1, period="time_to_isolation")}  # noqa: RUF012

    def flows(self, y, p):
        return {
            "s->i": p["beta"] * y["s"] * (y["i"] + 0.3 * y["q"]),
            "i->": p["gamma"] * y["i"],
            "i->q": p["delta"] * y["i"],
            "q->": p["gamma"] * y["q"],
        }

    def reproduction(self, y, p):
        return p["beta"] * y["s"] * (1 + 0.3 * p["delta"] / p["gamma"]) / (p["gamma"] + p["delta"])
