"""What a model of overlapping lists must say, and what it is given to say it with."""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

# A row for each pattern of lists, with 1 for those that it holds.
On = Float[np.ndarray, "pattern list"]


class Parameter(NamedTuple):
    """A model's own parameter, any real number, with its normal prior. Fits start at the mean."""

    name: str
    mean: float = 0.0
    scale: float = 2.0


class Effects(NamedTuple):
    """A model's parameters, on the log scale.

    Attributes:
        names: the lists' names.
        lists: each list's log rate or log odds, for people with the covariates in question.
        own: the model's own `parameters`, by name.
        terms: each term's effect, with the lists that it `holds` and those whose rates it `changes`.
    """

    names: tuple[str, ...]
    lists: Float[Array, " list"]
    own: Mapping[str, Float[Array, ""]]
    terms: Float[Array, " term"]
    holds: Bool[Array, "term list"]
    changes: Bool[Array, "term list"]

    def terms_within(self, on: On) -> Float[Array, " pattern"]:
        """The sum of the terms whose lists are all in each pattern."""
        return (jnp.dot(1 - on, self.holds.T) == 0) @ self.terms

    def terms_on_rates(self, on: On) -> Float[Array, "pattern list"]:
        """The sum of the terms that someone with each pattern would complete by joining each list."""
        lacks_one = jnp.dot(1 - on, self.holds.T) == 1
        return (lacks_one * self.terms) @ self.changes


class Model(eqx.Module):
    """A model that gives the expected count of each pattern of lists. Subclass it, and write `log_means`.

    Attributes:
        name: for `--model` and the result. `label` is the name in a comparison, if that differs.
        parameters: those that the model has beyond the level, the lists' effects and the terms.
        in_time: whether people join lists one at a time, which gives a meaning to exposure and windows.
        is_linear: whether the log means are linear in the parameters, so that existence is known ahead.
    """

    name: ClassVar[str] = "custom"
    label: ClassVar[str] = ""
    parameters: ClassVar[tuple[Parameter, ...]] = ()
    in_time: ClassVar[bool] = False
    is_linear: ClassVar[bool] = False

    def log_means(self, on: On, effects: Effects) -> Float[Array, " pattern"]:
        """The log of each pattern's expected count, up to a constant. The first pattern is the empty one."""
        raise NotImplementedError(f"{type(self).__name__} must define log_means(on, effects).")

    def __hash__(self) -> int:
        return hash(type(self))  # A model is part of a compiled program, whatever fields it has.


class RateModel(Model):
    """A model in which people join lists one at a time. Subclass it, and write `log_rates`.

    Absorbing and ordered lists, windows and exposure then apply by themselves.
    """

    in_time: ClassVar[bool] = True

    def log_rates(self, on: On, effects: Effects) -> Float[Array, "pattern list"]:
        """The log rate at which someone with each pattern joins each list that they are not on."""
        raise NotImplementedError(f"{type(self).__name__} must define log_rates(on, effects).")
