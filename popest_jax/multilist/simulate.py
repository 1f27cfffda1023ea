"""Tables of overlaps with a known population size."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import numpy as np
import pandas as pd

from popest_jax.errors import InputError, unknown
from popest_jax.files import PathLike, check_folder
from popest_jax.multilist.data.overlaps import MAX_PEOPLE
from popest_jax.multilist.data.patterns import members
from popest_jax.multilist.likelihood import Likelihood
from popest_jax.multilist.models.base import Model
from popest_jax.multilist.models.terms import assignments, parse_term
from popest_jax.multilist.solvers.model_space import model_space
from popest_jax.options import SEED, check_count, check_flag, check_seed, repeated
from popest_jax.results import Simulation
from popest_jax.runtime import in_float64, preferring_cpu

RATES = {"A": 0.6, "B": 0.5, "C": 0.4, "D": 0.5}

_LARGEST_EFFECT = 20
_expected_counts = eqx.filter_jit(Likelihood.expected_counts)


@in_float64
@preferring_cpu()
def simulate(
    population: int = 1000,
    *,
    rate: Any = None,
    term: Any = None,
    model: str | Model = "ctmc",
    absorbing: Any = None,
    ordered: Any = None,
    exposure: str = "fixed",
    window: Any = None,
    class_factor: Any = None,
    parameter: Any = None,
    seed: int = SEED,
    out: PathLike | None = None,
    overwrite: bool = False,
) -> Simulation:
    """Draw the lists of `population` people, and count those who are on at least one.

    Args:
        rate: each list's name and rate, as {"A": 0.6} or "A=0.6"; a plain sequence of numbers names the
            lists A, B and so on. For the log-linear model these are odds.
        term: each term's effect on the log scale, as {"A:B": 0.5} or "A->B=0.5".
        class_factor: for each of several classes of equal size, the factor on all its rates.
        parameter: the values of a model's own parameters, as {"name": 0.5}; by default their priors' means.

    Returns:
        A table with one row per pattern, and the truth.
    """
    overwrite = check_flag("--overwrite", overwrite)
    check_folder(out, ("data.csv", "truth.json"), overwrite=overwrite)
    population = check_count("--population", population, 1, int(MAX_PEOPLE))
    named = _rates(RATES if rate is None else rate)
    lists = tuple(named)
    effects = {parse_term(name, lists): value for name, (value,) in assignments(term, "--term", "A:B=0.5")}
    if any(abs(value) > _LARGEST_EFFECT for value in effects.values()):
        raise InputError(f"A --term's effect is on the log scale: keep it within {_LARGEST_EFFECT} of zero.")
    factors = _positive(
        [value for _, (value,) in _numbered(class_factor or 1, "--class-factor")], "--class-factor"
    )
    structure = {"absorbing": absorbing, "ordered": ordered, "exposure": exposure, "window": window}
    likelihood = Likelihood(model, lists, term=list(map(str, effects)), **structure)
    specification = likelihood.specification
    if specification.absorbing and not specification.in_time:
        raise InputError("Only the chain can simulate an absorbing list. Use --model ctmc.")
    space = model_space(specification)
    if space.redundant:
        raise InputError(
            f"--term {space.redundant[0]} cannot act apart from the rest of the model. Remove it."
        )

    params = np.array([effects.get(each, 0.0) for each in space.terms])
    params[space.orders == 1] = np.log(list(named.values()))
    own = {prior.name: prior.mean for prior in specification.equations.parameters}
    for name, (value,) in assignments(parameter, "--parameter", "NAME=0.5"):
        if name not in own:
            raise unknown("parameter", name, own, f"the model {specification.equations.name}")
        own[name] = value
    params[1 : 1 + len(own)] = list(own.values())
    shares = np.zeros(len(space.patterns))
    for factor in factors:
        one_class = params + (space.orders == 1) * np.log(factor)
        means = np.asarray(_expected_counts(likelihood, one_class))
        shares += means / means.sum()
    counts = np.random.default_rng(check_seed(seed)).multinomial(population, shares / shares.sum())
    seen = np.flatnonzero((counts > 0) & (space.patterns != 0))
    seen = seen[np.argsort(space.patterns[seen])]
    data = pd.DataFrame(members(space.patterns[seen], len(lists)).astype(int), columns=list(lists))
    data["count"] = counts[seen]
    truth = {"N": population, "rates": named, "terms": {str(name): value for name, value in effects.items()}}
    truth |= {"absorbing": list(specification.absorbing), **own}
    return Simulation("multilist", data, truth).write(out, overwrite)


def _numbered(values: Any, option: str) -> list[tuple[Any, tuple[float, ...]]]:
    """Plain numbers, under the names A, B and so on."""
    return assignments([(chr(65 + at), value) for at, value in enumerate(repeated(values))], option, "0.5")


def _positive(values: list[float], option: str) -> list[float]:
    if not all(1e-12 <= value <= 1e9 for value in values):
        raise InputError(f"Each {option} must be positive, from 1e-12 to 1e9.")
    return values


def _rates(rates: Any) -> dict[str, float]:
    is_named = isinstance(rates, Mapping) or any("=" in str(rate) for rate in repeated(rates))
    pairs = assignments(rates, "--rate", "A=0.5") if is_named else _numbered(rates, "--rate")
    names = [str(name).strip() for name, _ in pairs]
    if len(set(names)) < len(names) or {"", "count"} & {name.lower() for name in names}:
        raise InputError("Give each --rate its own list's name, other than 'count'.")
    return dict(zip(names, _positive([value for _, (value,) in pairs], "--rate"), strict=True))
