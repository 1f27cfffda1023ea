"""The flat parameter vector: its names, where each coefficient lies, and the order of the classes."""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np
from jaxtyping import Float, Int

from popest_jax.errors import InputError
from popest_jax.formulas.design import Basis
from popest_jax.formulas.parsing import parse_formula
from popest_jax.register.data.spec import Spec
from popest_jax.register.models.base import OWN_LAG, Coefficients, Model, Regression
from popest_jax.runtime import padded_size

MAX_PARAMETERS = 2000

Vector = Float[np.ndarray, " parameter"]


def plain_coefficients(model: Model) -> dict[str, Coefficients]:
    """The parameters without a formula, and last the classes' log odds against the first."""
    found = {name: one for name, one in model.parameters().items() if isinstance(one, Coefficients)}
    return found | {
        "classes": Coefficients([None, *(f"classes/class {c}" for c in range(2, model.spec.class_count + 1))])
    }


@dataclasses.dataclass(frozen=True)
class Structure:
    """All of a fitted model but the values of its parameters. `bases` has each formula's columns,
    and `effects` the shrunk effects of each regression and each (1 | x) in it. `unasked` are the factors that
    the fit added to the user's spec."""

    spec: Spec
    statement: Model
    bases: dict[str, Basis]
    effects: dict[tuple[str, str], Float[np.ndarray, "level ..."]] = dataclasses.field(default_factory=dict)
    unasked: Sequence[str] = ()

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
        effects = {}
        for name, regression in self.regressions.items():
            for group, levels in self.bases[name].groups.items():
                effects[name, group] = np.zeros(
                    (padded_size(len(levels) + 1), *np.array(regression.outputs, object).shape)
                )
                effects[name, group][1 : len(levels) + 1] = self.effects.get((name, group), 0.0)
        return self.statement.given(positions=self.positions, effects=effects)

    @property
    def regressions(self) -> dict[str, Regression]:
        return {name: one for name, one in self.statement.regressions().items() if name in self.bases}

    @cached_property
    def to_user(self) -> Float[np.ndarray, "parameter parameter"]:
        """The matrix that turns fitted parameters into coefficients in the user's units."""
        matrix = np.eye(len(self.names))
        for name, basis in self.bases.items():
            for places in self.positions[name].reshape(len(basis.columns), -1).T:
                kept = places >= 0
                matrix[np.ix_(places[kept], places[kept])] = basis.scaling[np.ix_(kept, kept)]
        return matrix

    def beyond(self, written: Spec) -> "Structure":
        """Mark what was added to the user's spec. Later years than the fit had count as its last."""
        asked = {factor.label for factor in written.factors()}
        formulas = self.statement.formulas(self.spec).values()
        unasked = sorted({factor.label for one in formulas for factor in (*one.factors, *one.groups)} - asked)
        years = [label for label in unasked if label == f"C({self.spec.time or 'year'})"]
        bases = {name: dataclasses.replace(basis, open_ended=years) for name, basis in self.bases.items()}
        return dataclasses.replace(self, bases=bases, unasked=unasked)

    def shown_together(self, name: str) -> list[str]:
        """A regression, and those that act only through its probabilities."""
        return [other for other, one in self.regressions.items() if name in (other, one.shown_with)]

    def unscaled(self) -> "Structure":
        """The same model, with parameters in the user's units."""
        plain = {
            name: dataclasses.replace(basis, scaling=np.eye(len(basis.columns)))
            for name, basis in self.bases.items()
        }
        return dataclasses.replace(self, bases=plain)

    @cached_property
    def _layout(self) -> tuple[list[str], dict[str, np.ndarray]]:
        taken: dict[str, int] = {}

        def place(names: object) -> np.ndarray:
            """Coefficients that get the same name are one parameter."""
            names = np.array(names, object)
            found = [-1 if name is None else taken.setdefault(name, len(taken)) for name in names.flat]
            return np.array(found, np.int32).reshape(names.shape)

        positions = {
            name: place(self._names(self.bases[name], one)) for name, one in self.regressions.items()
        }
        positions |= {name: place(one.names) for name, one in plain_coefficients(self.statement).items()}
        return list(taken), positions

    def _names(self, basis: Basis, regression: Regression) -> np.ndarray:
        """The name of each coefficient of a regression: by column, by class and by output."""
        outputs = np.array(regression.outputs, object)
        suffixes = self.statement.class_suffixes() if regression.by_class else [""]
        if basis.columns[0] != () and (len(suffixes) > 1 or (regression.shared_slopes and outputs.size > 1)):
            raise InputError(
                f"The formula for {basis.name} needs its intercept, which differs by class or register. "
                "Keep it."
            )

        others = self._own_lags(basis.name) if outputs.size > 1 else set()

        def name(column: tuple, label: str, suffix: str, output: str | None) -> str | None:
            if output is None or any(factor in others - {f"lag({output})"} for factor, _ in column):
                return None
            varies = not column and (regression.by_class is True or output in (regression.by_class or ()))
            own = output and not (regression.shared_slopes and (column or outputs.size == 1))
            term = label if not own else f"{output}:{label}" if column else output
            return f"{basis.name}/{term}{suffix if varies else ''}"

        columns = zip(basis.columns, basis.labels, strict=True)
        names = [
            name(*column, suffix, output)
            for column in columns
            for suffix in suffixes
            for output in outputs.flat
        ]
        classes = [len(suffixes)] if regression.by_class else []
        return np.array(names, object).reshape(-1, *classes, *outputs.shape)

    def _own_lags(self, name: str) -> set[str]:
        """The lags that a formula has only through lag(register), which act on their own register alone."""
        text = self.spec.formulas.get(name, "~ 1")
        if not OWN_LAG.search(text):
            return set()
        written = {factor.label for factor in parse_formula(text, shrunk=True).factors}
        return {f"lag({register})" for register in self.spec.registers} - written

    def class_intercepts(self) -> Int[np.ndarray, "class output"]:
        """The positions of the intercepts that may differ by class."""
        names = [name for name, one in self.regressions.items() if one.by_class]
        return np.hstack([self.positions[name][0].reshape(self.spec.class_count, -1) for name in names])

    def intercepts(self, names: Iterable[str]) -> Int[np.ndarray, " intercept"]:
        places = [self.positions[name][0].ravel() for name in names if self.bases[name].columns[0] == ()]
        return np.setdiff1d(np.concatenate([[-1], *places]), [-1])

    def starting_point(self) -> Vector:
        """Typical probabilities, no effect of any covariate, and classes set apart."""
        start = np.zeros(len(self.names) + 1)
        for name, regression in self.regressions.items():
            start[self.intercepts([name])] = regression.start
        for name, coefficients in plain_coefficients(self.statement).items():
            start[self.positions[name]] = coefficients.start
        if self.spec.class_count > 1:
            places = self.class_intercepts()
            start[places] += np.linspace(-1, 1, self.spec.class_count)[:, None] * (places[0] != places[1])
        return start[:-1]

    def default_starts(self) -> int:
        if self.spec.class_starts or self.spec.score_arrivals:
            return 1
        if self.spec.class_count > 1:
            return 4 * self.spec.class_count
        return 1 if len(self.statement.states) == 2 else 4

    def ordered(
        self, draws: Float[np.ndarray, "draw parameter"], like: Vector
    ) -> Float[np.ndarray, "draw parameter"]:
        """Relabel each draw's classes from low to high, on the intercept that differs most in `like`."""
        if self.spec.class_count == 1:
            return draws
        places, shares = self.class_intercepts(), self.positions["classes"]
        order = np.argsort(draws[:, places[:, np.ptp(like[places], axis=0).argmax()]], axis=1, kind="stable")
        rows, relabelled = np.arange(len(draws))[:, None], draws.copy()
        relabelled[:, places] = draws[:, places][rows, order]
        logits = np.pad(draws[:, shares[1:]], ((0, 0), (1, 0)))[rows, order]
        relabelled[:, shares[1:]] = logits[:, 1:] - logits[:, :1]
        return relabelled
