"""Waiting times of any mean and spread, as chains of exponential stages (the linear chain trick)."""

import math
from typing import Any, NamedTuple

import numpy as np

from popest_jax.epidemic.models.base import Dynamics, Named

MOST_STAGES = 16


class Chain(NamedTuple):
    """A share `entering` waits in `length` stages at `rate`. Then all wait in a last one, at `last_rate`."""

    length: int
    rate: float
    last_rate: float
    entering: float

    @classmethod
    def matching(cls, mean: float, sd: float, least: int = 0) -> "Chain":
        """The shortest chain with this mean and standard deviation, which is at least a quarter of it."""
        variance = max(sd**2, mean**2 / MOST_STAGES)
        if variance > mean**2 * (1 + 1e-9):
            entering = mean**2 / (2 * variance)
            return cls(1, 2 * entering / mean, 2 / mean, entering)
        length = max(math.ceil(mean**2 / variance - 1e-9) - 1, least)
        last = (mean + math.sqrt(max(length * ((length + 1) * variance - mean**2), 0))) / (length + 1)
        return cls(length, length / max(mean - last, mean / 50), 1 / last, 1.0)


class Staged(Dynamics):
    """A model in which the newly infected first wait in further latent stages, at the rate `stage_rate`."""

    def __init__(self, model: Dynamics, length: int, entering: float) -> None:
        self.model, self.entering = model, entering
        self.added = tuple(f"stage {number}" for number in range(1, length + 1))
        self.name, self.heterogeneity, self.largest_r0 = model.name, model.heterogeneity, model.largest_r0
        self.parameters, self.stages = (*model.own, "stage_rate"), model.stages
        self.own = model.own | {"stage_rate": self.own["stage_rate"]}
        self.counted = f"s->{self.added[0]}" if model.counted == model.infection else model.counted
        # Those who do not enter the stages go straight to where the model's own infections go.
        own_effects, target = dict(self.effects), self.compartments.index(model.moves[model.infection][1])
        first, entry = self.compartments.index(self.added[0]), own_effects[self.infection].copy()
        entry[[first, target]] = entering, 1 - entering
        self.effects = own_effects | {self.infection: entry}

    def flows(self, y: Named, p: Named) -> Named:
        flows = dict(self.model.flows(y, p))
        targets = (*self.added[1:], self.model.moves[self.model.infection][1])
        waits = {f"{at}->{to}": p["stage_rate"] * y[at] for at, to in zip(self.added, targets, strict=True)}
        return {f"s->{self.added[0]}": flows.pop(self.model.infection), **waits, **flows}

    def reproduction(self, y: Named, p: Named) -> Any:
        return self.model.reproduction(y, p)

    def noise(self, p: Named) -> Named:
        return self.model.noise(p)

    def derived(self, p: Named) -> Named:
        return self.model.derived(p)

    def notes(self) -> list[str]:
        return self.model.notes()

    def start(self, p: Named) -> dict[str, Any]:
        """The stages hold those whom an outbreak growing at its first rate would have put there."""
        state = super().start(p)
        inflow = self.entering * self.model.flows(state, {**p, "time": 0.0})[self.model.infection]
        leaving = p["stage_rate"] + first_growth(self, p)
        for name in self.added:
            state[name] = inflow / leaving
            inflow = p["stage_rate"] * state[name]
        return state

    def basic_reproduction(self, p: Named) -> Any:
        return self.model.basic_reproduction(p)


def generation_moments(dynamics: Dynamics, p: Named) -> tuple[Any, Any]:
    """The mean and the variance of the generation time."""
    mean, variance = (sum(p[name] ** -power for name in dynamics.stages) for power in (1, 2))
    if isinstance(dynamics, Staged):
        length, share = len(dynamics.added), dynamics.entering
        mean += share * length / p["stage_rate"]
        variance += share * length * (1 + length * (1 - share)) / p["stage_rate"] ** 2
    return mean, variance


def first_growth(dynamics: Dynamics, p: Named) -> Any:
    """The growth rate that R0 gives with a gamma generation time, or none if R0 is below 1."""
    mean, variance = generation_moments(dynamics, p)
    growth = (dynamics.basic_reproduction(p) ** (variance / mean**2) - 1) * mean / variance
    return (growth + abs(growth)) / 2


def with_generation_time(model: Dynamics, mean: float, sd: float) -> tuple[Dynamics, dict[str, float]]:
    """The model with as many stages as this generation time needs, and the rates that then give it."""
    own = len(model.stages) - 1
    chain = Chain.matching(mean, sd if not own else min(sd, mean), own)
    rates = dict.fromkeys(model.stages, chain.rate) | {"gamma": chain.last_rate}
    if chain.length == own:
        return model, rates
    entering = float(np.round(chain.entering, 12))
    return Staged(model, chain.length - own, entering), rates | {"stage_rate": chain.rate}
