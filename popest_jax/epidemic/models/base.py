"""What an epidemic model states: flows between compartments, which give its equations and its randomness."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from popest_jax.errors import InputError, unknown

# Values by name. They are floats, NumPy arrays or traced JAX arrays, so a model uses only arithmetic and jnp.
Named = Mapping[str, Any]

NOISES = ("overdispersed", "multinomial")

_SHARED = ("beta", "gamma", "rho")
_RESERVED = ("R0", "N", "cv", "reporting", "infectious_period", "weekday", "total", "time", "drift", "pull")
_RESERVED += ("size", "level", "lag", "timescale", "lateness", "randomness", "introductions")


@dataclasses.dataclass(frozen=True)
class Parameter:
    """A positive parameter of a model, besides `beta`, `gamma` and `rho`.

    Attributes:
        prior: its default prior, such as `"HalfNormal(1)"`. Without one it is taken for a rate.
        typical: the value that `simulate` uses unless it is given another.
        period: a name for its reciprocal, under which it can be fixed too and is reported too.
        shape: of a vector or a matrix. Its elements are `name_1`, `name_2` and so on, each with the prior.
            The model gets them as one array, whose further axes, if any, run over draws: index it or
            iterate over it, and reduce only along a named axis.
    """

    prior: str | None = None
    typical: float | Sequence[Any] | None = None
    period: str | None = None
    shape: tuple[int, ...] = ()


class Dynamics:
    """An epidemic model, in shares of the initial susceptibles: `s` starts at 1, `i` at `rho`, the rest at 0.

    Subclass it, with the methods `flows` and `reproduction` and any of the attributes below, or pass the same
    things as arguments.

    Attributes:
        name: what the model is called in results and, once it is listed in `MODELS`, in `--model`.
        parameters: the positive parameters besides `beta`, `gamma` and `rho`: their names, or a `Parameter`
            for each name.
        counted: the flow that the data count. Nobody may pass through it twice.
        stages: the rates whose reciprocals add up to the generation time, with `gamma` first.
        heterogeneity: the parameter, if any, that is the standard deviation of susceptibility.
        largest_r0: a bound that the model puts on R0.
        process: how `simulate` draws the exact epidemic. `gillespie` serves any flows.
    """

    name: str = "custom"
    parameters: Mapping[str, Parameter] | Iterable[str] = ()
    counted: str = "s->i"
    stages: tuple[str, ...] = ("gamma",)
    heterogeneity: str | None = None
    largest_r0: float = math.inf
    process: str = "gillespie"

    def __init__(
        self,
        name: str | None = None,
        flows: Callable[[Named, Named], Named] | None = None,
        reproduction: Callable[[Named, Named], Any] | None = None,
        parameters: Mapping[str, Parameter] | Iterable[str] | None = None,
        counted: str | None = None,
    ) -> None:
        given = {"name": name, "flows": flows, "reproduction": reproduction}
        given |= {"parameters": parameters, "counted": counted}
        vars(self).update({key: value for key, value in given.items() if value is not None})
        if flows is not None:
            self.check()

    def flows(self, y: Named, p: Named) -> Named:
        """The rate of each move of people, such as `"s->i"`, or `"i->"` for leaving.

        `y` is the state and `p` the parameters, with `p["time"]`. A key with no arrow gives the derivative of
        a variable that does not count people. Drift and steps in transmission multiply `p["beta"]`.
        """
        raise InputError(f"The model {self.name!r} has no flows. Give it a method `flows(self, y, p)`.")

    def reproduction(self, y: Named, p: Named) -> Any:
        """The effective reproduction number, from the same arguments as `flows`."""
        raise InputError(f"The model {self.name!r} needs a method `reproduction(self, y, p)`.")

    def noise(self, p: Named) -> Named:
        """The variance of any flow whose events are not Poisson, over its mean."""
        return {}

    def removal_rate(self, p: Named) -> Any:
        """The rate at which the infectious periods in a line list end."""
        return p["gamma"]

    def derived(self, p: Named) -> Named:
        """Further quantities to report."""
        return {}

    def notes(self) -> list[str]:
        """What a reader of the result must know about the model."""
        return []

    def with_degree(self, degree: float | None) -> "Dynamics":
        """The model with this mean number of contacts. One without a contact network returns itself."""
        return self

    def by_element(self, name: str, value: Any) -> dict[str, Any]:
        """A parameter's value by name or, for a vector, each element's. One value serves them all."""
        return {name: value}

    def __eq__(self, other: object) -> bool:
        # Equal models share their compiled programs.
        return isinstance(other, Dynamics) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash((type(self), self.name))

    def __repr__(self) -> str:
        return f"<model {self.name}: {', '.join(self._trial[0])}>"

    def _identity(self) -> tuple[object, ...]:
        own = {key: value for key, value in vars(self).items() if key not in _WORKED_OUT}
        return type(self), {key: np.asarray(value).tolist() for key, value in own.items()}

    def check(self) -> "Dynamics":
        """Return the model, or raise an `InputError` that says what is wrong with it."""
        if any(parameter.shape for parameter in self.own.values()):
            return _Elementwise(self).check()
        if taken := [name for name in self.own if name in _RESERVED or name.startswith("change_")]:
            raise InputError(f"The name {taken[0]!r} has its own meaning here. Rename that parameter.")
        if self.counted not in self.moves or not self.moves[self.counted][0]:
            raise unknown("counted flow", self.counted, self.moves, f"the model {self.name!r}")
        if self.moves[self.counted][1] in self.not_yet_counted or "s" not in self.not_yet_counted:
            raise InputError(
                f"In the model {self.name!r}, people must pass from 's' through {self.counted!r} at most "
                "once. Let them leave the model, or enter a compartment that does not lead back."
            )
        return self

    @cached_property
    def own(self) -> dict[str, Parameter]:
        """`parameters`, in full."""
        listed = [self.parameters] if isinstance(self.parameters, str) else self.parameters
        full = listed if isinstance(listed, Mapping) else dict.fromkeys(listed, Parameter())
        return {name: parameter for name, parameter in full.items() if name not in _SHARED}

    @property
    def names(self) -> tuple[str, ...]:
        """Every parameter of the flows."""
        return (*_SHARED, *self.own)

    @property
    def periods(self) -> dict[str, str]:
        """The rates whose reciprocals have names, with those names."""
        named = {name: parameter.period for name, parameter in self.own.items() if parameter.period}
        return {"gamma": "infectious_period", **named}

    def start(self, p: Named) -> dict[str, Any]:
        """The state at time zero."""
        return {name: 0 * p["rho"] + (name == "s") for name in self.compartments} | {"i": p["rho"]}

    def basic_reproduction(self, p: Named) -> Any:
        """R0: the reproduction number at the start."""
        return self.reproduction(self.start(p), {**p, "time": 0.0})

    @property
    def infected(self) -> list[str]:
        """`i`, and the other compartments that people reach from their infection on."""
        reached = [self.moves[self.infection][1]]
        for name in reached:
            onward = (target for source, target in self.moves.values() if source == name)
            reached.extend(one for one in onward if one in self.compartments and one not in reached)
        return list(dict.fromkeys(["i", *reached]))

    @cached_property
    def r0_is_ratio(self) -> bool:
        """Whether R0 is `beta / gamma`."""
        p = dict(zip(self.names, np.linspace(0.7, 0.2, len(self.names)), strict=True))
        return math.isclose(self.basic_reproduction(p), p["beta"] / p["gamma"], rel_tol=1e-6)

    @cached_property
    def _trial(self) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The keys that `flows` gives and the variables that it reads, found by calling it once."""
        state: dict[str, np.float64] = defaultdict(lambda: np.float64(0.5))
        params = dict.fromkeys((*self.names, "time"), np.float64(0.5))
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
    def infection(self) -> str:
        """The flow of new infections: the counted one if it leaves `s`, or else one that leads to it."""
        leaving = [key for key, (source, _) in self.moves.items() if source == "s"]
        if self.counted in leaving:
            return self.counted
        return next(key for key in leaving if self.moves[key][1] in self.not_yet_counted)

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


class _Elementwise(Dynamics):
    """A model with vector parameters, as one with a parameter for each element."""

    def __init__(self, model: Dynamics) -> None:
        traits = ("name", "counted", "stages", "heterogeneity", "largest_r0", "process")
        vars(self).update({trait: getattr(model, trait) for trait in traits})
        self.model, self.parameters = model, {}
        for name, whole in model.own.items():
            for element, typical in self.by_element(name, whole.typical).items():
                period = whole.period and whole.period + element.removeprefix(name)
                self.parameters[element] = Parameter(whole.prior, typical, period)

    def _elements(self, name: str) -> list[str]:
        shape = self.model.own[name].shape if name in self.model.own else ()
        return [name + "".join(f"_{index + 1}" for index in place) for place in np.ndindex(shape)]

    def by_element(self, name: str, value: Any) -> dict[str, Any]:
        if (names := self._elements(name)) == [name]:
            return {name: value}
        parts = value.split(",") if isinstance(value, str) and "(" not in value else value
        parts = list(parts.ravel() if isinstance(parts, jax.Array) else np.asarray(parts, object).ravel())
        if len(parts) not in (1, len(names)):
            raise InputError(f"{name} has {len(names)} elements, and {len(parts)} values were given for it.")
        return dict(zip(names, parts * (len(names) // len(parts)), strict=True))

    def _whole(self, p: Named) -> Named:
        vectors = {}
        for name, parameter in self.model.own.items():
            parts = [p[element] for element in self._elements(name)]
            xp = jnp if any(isinstance(part, jax.Array) for part in parts) else np
            stacked = xp.stack(xp.broadcast_arrays(*parts))
            vectors[name] = (
                stacked.reshape(*parameter.shape, *stacked.shape[1:]) if parameter.shape else p[name]
            )
        return {**p, **vectors}

    def flows(self, y: Named, p: Named) -> Named:
        return self.model.flows(y, self._whole(p))

    def reproduction(self, y: Named, p: Named) -> Any:
        return self.model.reproduction(y, self._whole(p))

    def noise(self, p: Named) -> Named:
        return self.model.noise(self._whole(p))

    def removal_rate(self, p: Named) -> Any:
        return self.model.removal_rate(self._whole(p))

    def derived(self, p: Named) -> Named:
        return self.model.derived(self._whole(p))

    def notes(self) -> list[str]:
        return self.model.notes()


_WORKED_OUT = {name for name, member in vars(Dynamics).items() if isinstance(member, cached_property)}


def change_names(count: int) -> tuple[str, ...]:
    """The factors by which each step multiplies transmission."""
    return tuple(f"change_{number}" for number in range(1, count + 1))
