"""Epidemic models, as flows between compartments. The flows give both the equations and their randomness."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from popest_jax.errors import InputError, unknown
from popest_jax.options import check_choice

Named = Mapping[str, Any]

_RESERVED = ("beta", "gamma", "rho", "R0", "N", "cv", "reporting", "infectious_period", "weekday", "total")


@dataclasses.dataclass(frozen=True)
class Dynamics:
    """A model in shares of the initial susceptibles: `s` starts at 1, `i` at `rho`, the rest at 0.

    Attributes:
        flows: takes the state and the parameters, as dicts, and gives the rate of each move of people, such
            as `"s->i"`, or `"i->"` for leaving. A key with no arrow gives the derivative of a variable that
            does not count people. A step in transmission multiplies `beta`.
        reproduction: the effective reproduction number, from the same arguments.
        parameters: the names of any positive parameters besides `beta`, `gamma` and `rho`.
        counted: the flow that the data count. Nobody may pass through it twice.
    """

    name: str
    flows: Callable[[Named, Named], Named]
    reproduction: Callable[[Named, Named], Any]
    parameters: tuple[str, ...] = ()
    counted: str = "s->i"

    def __post_init__(self) -> None:
        extras = [self.parameters] if isinstance(self.parameters, str) else self.parameters
        object.__setattr__(self, "parameters", tuple(name for name in extras if name not in _RESERVED[:3]))
        if taken := [name for name in self.parameters if name in _RESERVED or name.startswith("change_")]:
            raise InputError(f"The name {taken[0]!r} has its own meaning here. Rename that parameter.")
        if self.counted not in self.moves or not self.moves[self.counted][0]:
            raise unknown("counted flow", self.counted, self.moves, f"the model {self.name!r}")
        if self.moves[self.counted][1] in self.not_yet_counted or "s" not in self.not_yet_counted:
            raise InputError(
                f"In the model {self.name!r}, people must pass from 's' "
                f"through {self.counted!r} at most once. "
                "Let them leave the model, or enter a compartment that does not lead back."
            )

    @property
    def names(self) -> tuple[str, ...]:
        return ("beta", "gamma", "rho", *self.parameters)

    @property
    def built_in(self) -> bool:
        return self in MODELS.values()

    @cached_property
    def _trial(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The keys that `flows` gives and the variables that it reads, found by calling it once."""
        state: dict[str, Any] = defaultdict(lambda: np.float64(0.5))
        params = dict.fromkeys(self.names, np.float64(0.5))
        try:
            keys = tuple(self.flows(state, params))
            self.reproduction(state, params)
        except KeyError as error:
            raise InputError(
                f"The model {self.name!r} uses the parameter {error}. List it in `parameters`."
            ) from error
        changed = {"s", "i", *(part.strip() for key in keys for part in key.split("->"))}
        if constant := sorted(set(state) - changed):
            raise unknown("compartment", constant[0], sorted(changed - {""}), f"the model {self.name!r}")
        return keys, tuple(state)

    @cached_property
    def moves(self) -> dict[str, tuple[str, str]]:
        """Each flow of people, with its source and its destination."""
        parts = {key: key.partition("->") for key in self._trial[0] if "->" in key}
        return {key: (source.strip(), target.strip()) for key, (source, _, target) in parts.items()}

    @cached_property
    def not_yet_counted(self) -> tuple[str, ...]:
        """The compartments that lead to the counted flow."""
        found = [self.moves[self.counted][0]]
        for name in found:
            sources = (source for source, target in self.moves.values() if target == name)
            found.extend(source for source in sources if source and source not in found)
        return tuple(found)

    @cached_property
    def compartments(self) -> tuple[str, ...]:
        """The variables to solve for. Those that nothing depends on, such as the removed, are left out."""
        return tuple(dict.fromkeys(("s", "i", *self._trial[1], *self.not_yet_counted)))

    @cached_property
    def effects(self) -> dict[str, np.ndarray]:
        """What one unit of each flow does to the compartments and, last, to the count."""
        effects = {}
        for key in self._trial[0]:
            source, target = self.moves.get(key, ("", key))
            changes = [(name == target) - (name == source) for name in self.compartments]
            effects[key] = np.array([*changes, key == self.counted], float)
        return effects


def _sir(y: Named, p: Named) -> Named:
    return {"s->i": p["beta"] * y["s"] * y["i"], "i->": p["gamma"] * y["i"]}


def _seir(y: Named, p: Named) -> Named:
    return {"s->e": p["beta"] * y["s"] * y["i"], "e->i": p["sigma"] * y["e"], "i->": p["gamma"] * y["i"]}


def _frailty(y: Named, p: Named) -> Named:
    # Those still susceptible after the cumulative pressure H have mean frailty 1 / (1 + nu^2 H) = s^(nu^2).
    pressure = p["beta"] * y["i"]
    return {
        "s->i": pressure * y["s"] / (1 + p["nu"] ** 2 * y["H"]),
        "i->": p["gamma"] * y["i"],
        "H": pressure,
    }


def _reproduction(y: Named, p: Named) -> Any:
    return p["beta"] * y["s"] / p["gamma"]


def _frailty_reproduction(y: Named, p: Named) -> Any:
    return _reproduction(y, p) / (1 + p["nu"] ** 2 * y["H"])


MODELS = {
    model.name: model
    for model in (
        Dynamics("sir", _sir, _reproduction),
        Dynamics("frailty", _frailty, _frailty_reproduction, ("nu",)),
        Dynamics("network", _sir, _reproduction),
        Dynamics("seir", _seir, _reproduction, ("sigma",), counted="e->i"),
    )
}


def dynamics_for(model: str | Dynamics) -> Dynamics:
    return model if isinstance(model, Dynamics) else MODELS[check_choice("--model", model, MODELS)]


def change_names(count: int) -> tuple[str, ...]:
    """The factors by which each step multiplies transmission."""
    return tuple(f"change_{number}" for number in range(1, count + 1))
