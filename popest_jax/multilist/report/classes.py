"""The result of the latent classes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from popest_jax.errors import PopestError
from popest_jax.inference.groups import attempted
from popest_jax.inference.quantiles import central_limits
from popest_jax.multilist.data.overlaps import Observed
from popest_jax.multilist.data.patterns import members
from popest_jax.multilist.options import Options
from popest_jax.multilist.report import notes, plots, tables
from popest_jax.multilist.report.strata import strata_result, sum_of_draws
from popest_jax.multilist.report.wording import FAMILY, headline
from popest_jax.results import Estimate, Result

if TYPE_CHECKING:
    from popest_jax.multilist.fitting.classes import Sampled

_ASSUMPTIONS = (
    notes.LINKED,
    "The population is the same for all the lists.",
    "Within each latent class the lists are independent, and no class is all but invisible.",
)
_NO_ALLOWANCE = (
    "The interval has no allowance for dependence that no table shows, so on real lists it is often too low."
)


def _facts(lists: Sequence[str], options: Options) -> dict[str, Any]:
    return {
        "kind": "latent classes",
        "lists": list(lists),
        "terms": [],
        "classes": options.latent_classes,
        "select": "none",
    }


def _coefficients(found: "Sampled", level: float) -> pd.DataFrame:
    """Each class's share, and its probability on each list, largest class first."""
    draws = np.concatenate([found.shares[..., None], found.probabilities], axis=-1).reshape(
        len(found.shares), -1
    )
    names = [
        f"class_{at + 1}:{name}" for at in range(found.shares.shape[1]) for name in ("(share)", *found.lists)
    ]
    lower, upper = central_limits(draws, level)
    columns = {
        "estimate": np.median(draws, axis=0),
        "lower": lower,
        "upper": upper,
        "standard_error": draws.std(axis=0),
    }
    return pd.DataFrame({"parameter": names, **columns})


def _single_result(
    options: Options, found: "Sampled", first_notes: Sequence[str] = (), **fields: Any
) -> Result:
    posterior, lists, seen = found.posterior, found.lists, float(found.observed.sum().round(6))
    size = posterior.estimates(options.level)["N"]
    size = Estimate(size.estimate) if options.interval == "none" else size
    cells = {"patterns": found.patterns, "observed": found.observed, "expected": found.expected}
    frames = {
        "completeness": tables.completeness(
            lists, found.observed @ members(found.patterns, len(lists)), size
        ),
        "coefficients": _coefficients(found, options.level),
        "residuals": tables.residuals(lists, **cells),
        "sensitivity": tables.sensitivity(seen, len(lists), size),
    }
    deviance = float(np.sum(frames["residuals"]["residual"] ** 2) + 2 * max(seen - found.expected.sum(), 0))
    test = {"deviance": deviance, "degrees_of_freedom": None, "p_value": None, "simulations": 0}
    result = Result(
        family=FAMILY,
        headline=headline(size, seen, options.level, is_shrunk=False),
        model=_facts(lists, options),
        estimates={"N": size},
        level=options.level,
        notes=[*first_notes, *posterior.notes(), _NO_ALLOWANCE],
        assumptions=_ASSUMPTIONS,
        tables=frames,
        shown=["completeness"],
        plots={
            "overlaps": partial(plots.overlaps, lists=lists, **cells),
            "posterior": partial(plots.spread, sizes=posterior.values["N"].ravel(), size=size, what="Draws"),
            "sensitivity": partial(plots.sensitivity, table=frames["sensitivity"]),
        },
        details={
            "observed": seen,
            "bic": None,
            "deviance": deviance,
            "interval": options.interval,
            "goodness_of_fit": test,
        }
        | posterior.details(),
        posterior=posterior.draws() | found.groups,
        **fields,
    )
    return posterior.checked(result, "Raise --draws, or lower --classes.")


def classes_result(
    found: "Mapping[str, Sampled | PopestError]",
    observed: Observed,
    options: Options,
    first_notes: Sequence[str],
    **fields: Any,
) -> Result:
    """`fields` are further ones of the `Result`."""
    if not observed.is_grouped:
        if isinstance(sampled := found[""], PopestError):
            raise sampled
        return _single_result(options, sampled, first_notes, **fields)
    groups = {name: attempted(partial(_single_result, options), sampled) for name, sampled in found.items()}
    total, sentences = partial(sum_of_draws, groups, options.level), [*first_notes, notes.INDEPENDENT_STRATA]
    return strata_result(
        groups, observed, options, total, sentences, {}, model=_facts(observed.lists, options), **fields
    )
