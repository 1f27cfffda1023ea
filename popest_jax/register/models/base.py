"""What a model states: its hidden states, its parameters, and the probabilities of one step."""

import copy
import dataclasses
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, ClassVar, Literal, NamedTuple, Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from popest_jax.formulas.parsing import Formula, Values, parse_formula
from popest_jax.register.data.spec import OWN_REGISTER, Spec
from popest_jax.register.data.steps import StepMask, Steps

# Finite, so that no derivative meets zero times infinity.
LOG_ZERO = -1e30
_FEW_TERMS = 20
OWN_LAG = re.compile(rf"\blag\(\s*{OWN_REGISTER}\s*\)")

Params = Float[Array, " parameter"]
# One step's entries of `Steps.events`, or of `Steps.seen`.
Record = Mapping[str, Array]
Labels = str | None | Sequence["Labels"]


def log(probability: ArrayLike) -> Array:
    """A logarithm for use in `emission`: at zero it is very low, and its derivatives stay finite."""
    probability = jnp.asarray(probability, float)
    possible = probability > jnp.finfo(probability.dtype).tiny
    return jnp.where(possible, jnp.log(jnp.where(possible, probability, 1.0)), LOG_ZERO)


def dot(left: ArrayLike, right: ArrayLike) -> Array:
    """The product over the last axis of `left` and the first of `right`."""
    # An accelerator's default precision is too coarse for a likelihood.
    return jnp.tensordot(left, right, 1, precision="highest")


def once(values: Array) -> Array:
    """The same values, which the compiler may not work out again in each place that uses them."""
    return jax.lax.optimization_barrier(values)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def total(values: Array, axis: int = -1) -> Array:
    """`values.sum(axis)`. Written out, a few terms fuse with their neighbours, which a reduction does not."""
    return _written_out(values, axis)


def _written_out(values: Array, axis: int) -> Array:
    if not 0 < values.shape[axis] <= _FEW_TERMS:
        return values.sum(axis)
    terms = (jax.lax.index_in_dim(values, place, axis, False) for place in range(values.shape[axis]))
    return reduce(operator.add, terms)


@total.defjvp
def _total_jvp(axis: int, values: tuple[Array], changes: tuple[Array]) -> tuple[Array, Array]:
    # Run backwards, a reduction is one broadcast, and a written-out sum is a pass for each term.
    is_short = changes[0].shape[axis] <= 3
    return total(values[0], axis), _written_out(changes[0], axis) if is_short else changes[0].sum(axis)


@dataclasses.dataclass(frozen=True)
class Regression:
    """A linear predictor, whose formula the spec may give under this parameter's name.

    Its value has an axis for `by_state`, one for `by_class` and those of `outputs`, where it has them.

    Attributes:
        of: the part of the model that reads it. A transition has the covariates of the year before.
        start: the intercept from which the search starts.
        default: its formula where the spec writes none.
        outputs: labels, in an array of any shape, each with coefficients of its own. None stands for zero.
        shared_slopes: only the intercept differs between the outputs.
        by_class: the intercept differs between the latent classes: in all outputs, or in those named.
        by_state: variables that depend on the hidden state, each with its values along that axis.
        bears_on: the steps whose probability depends on it, from which its columns are learnt.
        optional: it is left out when it bears on no step.
        shown_with: it has no probabilities of its own, but acts on those of this regression.
        hidden: it is not seen directly, so that further starts of the search move it.
    """

    of: Literal["transition", "emission"] = "transition"
    start: float = 0.0
    default: str = "~ 1"
    outputs: Labels = ""
    shared_slopes: bool = False
    by_class: bool | Sequence[str] = False
    by_state: Mapping[str, Values] = dataclasses.field(default_factory=dict)
    bears_on: Callable[[Steps], StepMask] = lambda steps: ~steps.first
    optional: bool = False
    shown_with: str | None = None
    hidden: bool = True

    @property
    def rows(self) -> tuple[int, ...]:
        """The axis of `by_state`, if there is one."""
        return tuple(len(values) for values in self.by_state.values())[:1]

    def state_labels(self) -> list[str]:
        """What follows the regression's name in the label of each row along that axis."""
        for name, values in self.by_state.items():
            return [f"/{value}" if isinstance(value, str) else f"/{name}={value:g}" for value in values]
        return [""]


class Coefficients(NamedTuple):
    """Parameters without a formula: their `names` in an array of any shape, with None for zero."""

    names: Labels
    start: float = 0.0


@dataclasses.dataclass(frozen=True)
class Logits:
    """The value of each parameter in one step, by name: `logit["survival"]`.

    Attributes:
        common: the part that all classes share.
        shifts: what each class adds, for the regressions that are `by_class`.
    """

    common: dict[str, Array]
    shifts: dict[str, Array]

    def __getitem__(self, name: str) -> Array:
        if name not in self.shifts:
            return self.common[name]
        return jnp.expand_dims(self.common[name], -self.shifts[name].ndim) + self.shifts[name]

    def __contains__(self, name: object) -> bool:
        return name in self.common

    def shifted(self, name: str, by: ArrayLike) -> "Logits":
        """The same values, with something added to one of them."""
        return Logits(self.common | {name: self.common[name] + by}, self.shifts)

    def probability(self, name: str, otherwise: ArrayLike = 0.0) -> Array:
        """The inverse logit, or `otherwise` where the model has no such parameter."""
        return jax.nn.sigmoid(self[name]) if name in self else jnp.asarray(otherwise, float)


class Solver(Protocol):
    """Data that are laid out for one way of computing the likelihood."""

    def log_likelihood(self, model: "Model", params: Params, weights: ArrayLike | None) -> Array: ...


class Model(eqx.Module):
    """A hidden Markov model of people or animals, each of whom belongs to one latent class for life.

    A subclass gives `states`, `parameters`, `initial`, `transition` and `emission`. The last three describe
    one step, and return a dict whose keys are positions among the states. What they leave out is impossible,
    and each value is one number, or one for each class. The solvers and all derivatives follow from that.

    Attributes:
        name: what `model = "..."` in a spec calls it: by default the class's name, in lower case.
        reads: the kind of data that it is for.
        spec: the spec, without the text of its formulas. `fit` fills in this and the other fields.
        positions: where in the flat parameter vector each coefficient lies; -1 stands for zero.
        effects: for each regression and each (1 | x) in it, a row of zeros and then one for each level.
    """

    name: ClassVar[str]
    reads: ClassVar[Literal["person-years", "capture histories"]]
    spec: Spec = eqx.field(static=True, kw_only=True, default=Spec(model="cjs"))
    positions: dict[str, Int[ArrayLike, "..."]] = eqx.field(kw_only=True, default_factory=dict)
    effects: dict[tuple[str, str], Float[ArrayLike, "level ..."]] = eqx.field(
        kw_only=True, default_factory=dict
    )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.name = vars(cls).get("name", cls.__name__.lower())

    def __hash__(self) -> int:
        return id(self)  # Arrays have none, and `jax.jit(model.log_likelihood)` needs one.

    @property
    def states(self) -> tuple[str, ...]:
        """The names of the hidden states. Those that share a name are reported as one."""
        raise NotImplementedError

    def parameters(self) -> dict[str, Regression | Coefficients]:
        """The parameters, by the names under which the other methods find them in `logit`."""
        raise NotImplementedError

    def initial(self, logit: Logits, events: Record) -> Mapping[int, ArrayLike]:
        """The probability of each state after a person's first step, together with its events."""
        raise NotImplementedError

    def transition(self, logit: Logits, events: Record) -> Mapping[tuple[int, int], ArrayLike]:
        """The probability of each move from one state to the next, together with the step's events."""
        raise NotImplementedError

    def emission(self, logit: Logits, seen: Record) -> Mapping[int, ArrayLike]:
        """The logarithm of the probability of what was seen, in each state."""
        raise NotImplementedError

    def normalisers(self, logit: Logits) -> dict[str, Array]:
        """Costly terms of `emission` that depend on the covariates alone, and on no `hidden` regression.

        `emission` finds them in `logit`.
        """
        return {}

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of the latent classes. Those that share a name are reported as one."""
        return tuple(f"class {number + 1}" for number in range(self.spec.class_count))

    def log_shares(self, logit: Logits) -> Float[Array, " class"]:
        """The logarithm of each class's share of the people."""
        return jax.nn.log_softmax(logit["classes"])

    def probabilities(self, name: str, logit: Logits) -> dict[str, Array]:
        """What the result's tables show for one regression, by label: here each value's inverse logit."""
        regression = self.regressions()[name]
        classes = self.class_suffixes() if regression.by_class else [""]
        outputs = [f"/{label}" if label else "" for label in np.ravel(np.array(regression.outputs, object))]
        labels = [f"{name}{a}{c}{b}" for a in regression.state_labels() for b in classes for c in outputs]
        return dict(zip(labels, logit.probability(name).ravel(), strict=True))

    def shares(self, logit: Logits) -> dict[str, Array]:
        """What the result's tables show of the classes, by label."""
        shares = jax.nn.softmax(logit["classes"])
        return {f"classes/class {c + 1}": share for c, share in enumerate(shares) if len(shares) > 1}

    def assumptions(self) -> list[str]:
        """What must hold for the estimates to be right, in sentences for the report."""
        return []

    def check(self, spec: Spec) -> None:
        """Raise `InputError` for a spec that this model cannot take."""

    def log_likelihood(
        self, params: Float[ArrayLike, " parameter"], data: Solver, weights: ArrayLike | None = None
    ) -> Float[Array, ""]:
        """The log-likelihood, as a pure function.

        Args:
            params, data: as `register.build` returns them.
            weights: in place of `data.weights`, as a bootstrap needs.
        """
        return data.log_likelihood(self, jnp.asarray(params, float), weights)

    @property
    def traits(self) -> dict[str, Any]:
        """The further keyword-only fields, which the data fill in and a saved model keeps."""
        names = [field.name for field in dataclasses.fields(self) if field.kw_only]
        return {name: getattr(self, name) for name in names if name not in Model.__annotations__}

    def regressions(self) -> dict[str, Regression]:
        """The parameters that have a formula."""
        return {name: one for name, one in self.parameters().items() if isinstance(one, Regression)}

    def formulas(self, spec: Spec) -> dict[str, Formula]:
        """The formula of each regression, whether written or left at its default."""
        texts = {name: spec.formulas.get(name, one.default) for name, one in self.regressions().items()}
        own = "(" + " + ".join(f"lag(`{register}`)" for register in spec.registers) + ")"
        return {
            name: parse_formula(OWN_LAG.sub(lambda _: own, text), shrunk=True) for name, text in texts.items()
        }

    def class_suffixes(self) -> list[str]:
        """What follows a label to name its class."""
        count = self.spec.class_count
        return [f"[class {number + 1}]" for number in range(count)] if count > 1 else [""]

    def given(self, spec: Spec | None = None, **fields: Any) -> Self:
        """A copy with this spec and these fields. Specs that differ only in formulas share a program."""
        model = copy.copy(self)
        if spec is not None:
            formulas = dict.fromkeys(spec.formulas, "~ 1")
            fields["spec"] = dataclasses.replace(
                spec.as_written(), formulas=formulas, class_starts=(), prior_sd=None
            )
        for field in dataclasses.fields(self):
            if field.name in fields:
                object.__setattr__(model, field.name, fields[field.name])
        return model
