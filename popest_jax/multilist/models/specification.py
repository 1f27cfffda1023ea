"""What a model assumes, in terms of the lists' names."""

import dataclasses
from collections.abc import Collection, Sequence
from itertools import combinations
from typing import Any

from popest_jax.errors import InputError
from popest_jax.multilist.data.patterns import check_list_count
from popest_jax.multilist.models import MODELS
from popest_jax.multilist.models.base import Model
from popest_jax.multilist.models.terms import (
    Term,
    Window,
    find_list,
    parse_orders,
    parse_terms,
    parse_windows,
)
from popest_jax.options import check_choice, check_count, repeated

MAX_CLASSES = 5
MAX_MODEL_LISTS = 20


@dataclasses.dataclass(frozen=True)
class Specification:
    """A model's equations, with all that the options say of its lists.

    Attributes:
        unused: lists that nobody can join. They keep their place, so that no program is compiled again.
        is_penalised: whether the classes' factors have their prior, for want of a maximum without it.
    """

    equations: Model
    lists: tuple[str, ...]
    terms: tuple[Term, ...] = ()
    absorbing: tuple[str, ...] = ()
    ordered: tuple[tuple[str, str], ...] = ()
    windows: tuple[Window, ...] = ()
    exposure: str = "fixed"
    heterogeneity: str | None = None
    classes: int = 1
    unused: tuple[str, ...] = ()
    is_penalised: bool = False

    @property
    def in_time(self) -> bool:
        return self.equations.in_time

    @property
    def is_linear(self) -> bool:
        """Whether the log means are linear in the parameters, so that existence is known before the fit."""
        return self.equations.is_linear and self.classes == 1

    @property
    def used(self) -> tuple[str, ...]:
        return tuple(name for name in self.lists if name not in self.unused)

    @property
    def kept_terms(self) -> tuple[Term, ...]:
        """The terms that were given and, in a model without time, those that stand in for absorbing lists."""
        pairs = () if self.in_time else combinations(self.used, 2)
        forced = [Term(pair) for pair in pairs if not set(pair).isdisjoint(self.absorbing)]
        return tuple(dict.fromkeys([*self.terms, *forced]))

    def bits(self, names: Collection[str]) -> int:
        """A set of lists as a pattern: bit j stands for list j."""
        return sum(1 << self.lists.index(name) for name in set(names))

    def without(self, names: Collection[str]) -> "Specification":
        """The same model with these lists unused, and nothing left that refers to them."""
        gone = set(names)
        return dataclasses.replace(
            self,
            terms=tuple(term for term in self.terms if gone.isdisjoint(term.lists)),
            absorbing=tuple(name for name in self.absorbing if name not in gone),
            ordered=tuple(pair for pair in self.ordered if gone.isdisjoint(pair)),
            unused=tuple(name for name in self.lists if name in gone or name in self.unused),
        )

    def compact(self) -> "Specification":
        """The same model with its unused lists gone."""
        windows = tuple(window for window in self.windows if window.name in self.used)
        return dataclasses.replace(self, lists=self.used, unused=(), windows=windows)


def find_model(model: str | Model) -> Model:
    """A built-in model by its name, or the user's own."""
    if isinstance(model, type) and issubclass(model, Model):
        raise InputError(f"model is the class {model.__name__}. Give an instance: {model.__name__}().")
    return model if isinstance(model, Model) else MODELS[check_choice("--model", model, MODELS)]()


def specify(
    model: str | Model,
    lists: Sequence[str],
    *,
    term: Any = (),
    absorbing: Any = (),
    ordered: Any = (),
    window: Any = (),
    exposure: str = "fixed",
    heterogeneity: str | None = None,
    classes: int = 1,
) -> Specification:
    """Read and check the options that define a model."""
    lists = tuple(str(name) for name in repeated(lists))
    check_list_count(len(lists), "The model")
    if len(lists) > MAX_MODEL_LISTS:
        raise InputError(
            f"There are {len(lists)} lists, and this model takes {MAX_MODEL_LISTS}. Give --most-lists 10, "
            "which joins the smallest into one, or --classes 10 alone."
        )
    if len(set(lists)) < len(lists):
        raise InputError("Two lists have the same name. Give each its own.")
    absorbing = {find_list(name, lists, "--absorbing") for name in repeated(absorbing)}
    if heterogeneity is not None:
        heterogeneity = check_choice("--heterogeneity", heterogeneity, ("darroch", "chao"))
    specification = Specification(
        find_model(model),
        lists,
        parse_terms(term, lists),
        tuple(name for name in lists if name in absorbing),
        parse_orders(ordered, lists),
        parse_windows(window, lists),
        check_choice("--exposure", exposure, ("fixed", "uniform", "exponential")),
        heterogeneity,
        check_count("--classes", classes, 1, MAX_CLASSES),
    )
    _check_combination(specification)
    return specification


def _check_combination(model: Specification) -> None:
    in_time = {
        "--exposure": model.exposure != "fixed",
        "--window": model.windows,
        "A directed term": any(term.directed for term in model.terms),
    }
    for option, given in in_time.items():
        if given and not model.in_time:
            raise InputError(f"{option} needs time, which a log-linear model lacks. Use --model ctmc.")
    if model.heterogeneity and model.in_time:
        raise InputError("--heterogeneity needs --model loglinear. For the chain, use --classes 2.")
    if model.heterogeneity and model.classes > 1:
        raise InputError("--heterogeneity and --classes describe the same thing. Use one of them.")
    if model.equations.parameters and (model.heterogeneity or model.classes > 1):
        raise InputError("--heterogeneity and --classes cannot go with a model that has its own parameters.")
    if model.windows and model.exposure == "exponential":
        raise InputError(
            "--window needs a period with an end, and --exposure exponential has none. Use fixed or uniform."
        )
    for earlier, later in model.ordered:
        if earlier in model.absorbing:
            raise InputError(
                f"Nobody could join {later!r}: it must follow {earlier!r}, which is absorbing. "
                "Change --ordered or --absorbing."
            )
