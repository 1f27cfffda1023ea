"""The flat parameter vector: its names, where each coefficient lies, and the order of the classes."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from popest_jax.errors import InputError
from popest_jax.formulas.design import Basis
from popest_jax.register.data.spec import Spec
from popest_jax.register.models.register import CaptureModel, RegisterModel
from popest_jax.register.solvers.stretches import Model

MAX_PARAMETERS = 2000
_AT_ONCE = "struck_off/in the year of leaving"
_STARTING_LOGITS = {
    "emigration": -2.5,
    "reimmigration": -2.0,
    "struck_off": -1.5,
    "initially_absent": -2.0,
    "registers": -0.5,
    "false_positives": -2.0,
    "false_positives_after_death": -2.0,
    "movement": -1.5,
}

Vector = Float[np.ndarray, " parameter"]


@dataclasses.dataclass(frozen=True)
class Structure:
    """Everything about a model but the values of its parameters."""

    spec: Spec
    states: tuple[str, ...]
    bases: Mapping[str, Basis]
    removes_at_once: bool

    def __post_init__(self) -> None:
        if len(self.names) > MAX_PARAMETERS:
            raise InputError(
                f"The model has {len(self.names):,} parameters; the limit is {MAX_PARAMETERS:,}. "
                "Merge levels, or use fewer terms in the formula for the registers."
            )

    @property
    def names(self) -> list[str]:
        return self._layout[0]

    @property
    def positions(self) -> dict[str, Int[np.ndarray, "..."]]:
        return self._layout[1]

    @property
    def model(self) -> Model:
        if self.spec.is_register:
            paired = sorted({place for pair in self.spec.pair_positions() for place in pair})
            return RegisterModel(self.positions, tuple(paired))  # pyright: ignore[reportArgumentType]
        return CaptureModel(self.positions)  # pyright: ignore[reportArgumentType]

    @cached_property
    def to_user(self) -> Float[np.ndarray, "parameter parameter"]:
        """The matrix that turns fitted parameters into coefficients in the user's units."""
        matrix = np.eye(len(self.names))
        for name, basis in self.bases.items():
            for places in self.positions[name].reshape(len(basis.columns), -1).T:
                if places[0] >= 0:
                    matrix[np.ix_(places, places)] = basis.scaling
        return matrix

    def unscaled(self) -> "Structure":
        """The same model, with parameters in the user's units."""
        plain = {
            name: dataclasses.replace(basis, scaling=np.eye(len(basis.columns)))
            for name, basis in self.bases.items()
        }
        return dataclasses.replace(self, bases=plain)

    @cached_property
    def _layout(self) -> tuple[list[str], dict[str, np.ndarray]]:
        spec, taken = self.spec, {}

        def place(shape: tuple[int, ...], name_of: Callable[..., str | None]) -> np.ndarray:
            """Coefficients that get the same name are one parameter."""
            names = (name_of(*index) for index in itertools.product(*map(range, shape)))
            found = [-1 if name is None else taken.setdefault(name, len(taken)) for name in names]
            return np.array(found, np.int32).reshape(shape)

        positions = {name: place(*self._naming(basis)) for name, basis in self.bases.items()}
        if self.removes_at_once:
            positions["struck_off_at_once"] = place((), lambda: _AT_ONCE)
        if pairs := set(spec.pair_positions()):
            registers = spec.registers
            positions["pairs"] = place(
                (len(registers),) * 2,
                lambda a, b: f"registers/{registers[a]}:{registers[b]}" if (a, b) in pairs else None,
            )
        positions["classes"] = place((spec.classes,), lambda c: f"classes/class {c + 1}" if c else None)
        return list(taken), positions

    def _naming(self, basis: Basis) -> tuple[tuple[int, ...], Callable[..., str | None]]:
        """The shape of a formula's coefficients, columns first, and the name of each."""
        spec, name, labels = self.spec, basis.name, basis.labels
        several = name.startswith("false_positives") and len(spec.false_positives) > 1
        by_class = name in ("registers", "detection") and spec.classes > 1
        if (several or by_class) and basis.columns[0] != ():
            raise InputError(
                f"The formula for {name} needs its intercept, which differs by class or register. Keep it."
            )

        def of_class(column: int, klass: int, varies: bool = True) -> str:
            return f"[class {klass + 1}]" if by_class and varies and column == 0 else ""

        def of_register(column: int, klass: int, place: int) -> str:
            register = spec.registers[place]
            varies = register in (spec.class_registers or spec.registers)
            term = f":{labels[column]}" if basis.columns[column] else ""
            return f"registers/{register}{term}{of_class(column, klass, varies)}"

        def of_move(column: int, origin: int, destination: int) -> str | None:
            term = f":{labels[column]}" if basis.columns[column] else ""
            return (
                None
                if origin == destination
                else f"movement/{self.states[origin]}->{self.states[destination]}{term}"
            )

        if name == "registers":
            return (len(labels), spec.classes, len(spec.registers)), of_register
        if name == "movement":
            return (len(labels), *[len(self.states) - 1] * 2), of_move
        if name == "detection":
            return (
                len(labels),
                spec.classes,
            ), lambda column, c: f"{name}/{labels[column]}{of_class(column, c)}"
        if name.startswith("false_positives"):
            return (
                (len(labels), len(spec.false_positives)),
                lambda column, k: (
                    f"{name}/{spec.false_positives[k] if several and column == 0 else labels[column]}"
                ),
            )
        return (len(labels),), lambda column: f"{name}/{labels[column]}"

    def class_intercepts(self) -> Int[np.ndarray, "class output"]:
        """The positions of the intercepts, some of which differ by class."""
        return self.positions["registers" if self.spec.is_register else "detection"][0].reshape(
            self.spec.classes, -1
        )

    def intercepts(self) -> Int[np.ndarray, " intercept"]:
        places = [
            self.positions[name][0].ravel() for name, basis in self.bases.items() if basis.columns[0] == ()
        ]
        return np.setdiff1d(np.concatenate([[-1], *places]), [-1])

    def starting_point(self) -> Vector:
        """Typical probabilities, no effect of any covariate, and classes set apart."""
        start = np.zeros(len(self.names) + 1)
        logits = _STARTING_LOGITS | {"survival": 3.0 if self.spec.is_register else 0.5}
        for name, basis in self.bases.items():
            if basis.columns[0] == ():
                start[self.positions[name][0]] = logits.get(name, 0.0)
        if self.spec.classes > 1:
            places = self.class_intercepts()
            start[places] += np.linspace(-1, 1, self.spec.classes)[:, None] * (places[0] != places[1])
        return start[:-1]

    def ordered(
        self, draws: Float[np.ndarray, "draw parameter"], like: Vector
    ) -> Float[np.ndarray, "draw parameter"]:
        """Relabel each draw's classes from low to high, on the intercept that differs most in `like`."""
        if self.spec.classes == 1:
            return draws
        places, shares = self.class_intercepts(), self.positions["classes"]
        order = np.argsort(draws[:, places[:, np.ptp(like[places], axis=0).argmax()]], axis=1, kind="stable")
        rows, relabelled = np.arange(len(draws))[:, None], draws.copy()
        relabelled[:, places] = draws[:, places][rows, order]
        logits = np.pad(draws[:, shares[1:]], ((0, 0), (1, 0)))[rows, order]
        relabelled[:, shares[1:]] = logits[:, 1:] - logits[:, :1]
        return relabelled
