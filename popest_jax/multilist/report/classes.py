"""The result of the latent classes."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from popest_jax.errors import PopestError
from popest_jax.inference.quantiles import central_limits
from popest_jax.multilist.data.overlaps import Observed
from popest_jax.multilist.options import Options
from popest_jax.multilist.report import common, plots
from popest_jax.multilist.report.strata import independent_strata, succeeded
from popest_jax.results import Estimate, Result

if TYPE_CHECKING:
    from popest_jax.multilist.fitting.sampling import SampledClasses

_ASSUMPTIONS = (
    common.LINKED,
    "The population is the same for all the lists.",
    "Within each latent class the lists are independent, and no class is all but invisible.",
)
_NO_ALLOWANCE = (
    "The interval has no allowance for dependence that no table shows, so on real lists it is often too low."
)


def _coefficients(found: "SampledClasses", level: float) -> pd.DataFrame:
    """Each class's share, and its probability on each list, largest class first."""
    draws, parts = np.dstack([found.shares, found.probabilities]), ("(share)", *found.cells.lists)
    names = [f"class_{at + 1}:{name}" for at in range(draws.shape[1]) for name in parts]
    draws = draws.reshape(len(draws), -1)
    values = common.with_limits(
        "estimate", np.array([np.median(draws, axis=0), *central_limits(draws, level)])
    )
    return pd.DataFrame({"parameter": names, **values, "standard_error": draws.std(axis=0)})


def classes_result(
    found: "Mapping[str, SampledClasses | PopestError]",
    observed: Observed,
    options: Options,
    notes: Sequence[str],
    **fields: Any,
) -> Result:
    """`fields` are further ones of the `Result`."""
    facts = {"kind": "latent classes", "lists": list(observed.lists), "terms": []}
    facts |= {"classes": options.latent_classes, "select": "none"}

    def single(name: str, notes: Sequence[str] = (), **fields: Any) -> Result:
        own = succeeded(found[name])
        (posterior, groups), cells = own.sampled, own.cells
        size = posterior.estimates(options.level)["N"]
        size = Estimate(size.estimate) if options.interval == "none" else size
        tables = {"coefficients": _coefficients(own, options.level)}
        drawn = {"posterior": partial(plots.spread, sizes=posterior.values["N"], size=size, what="Draws")}
        details = {"bic": None, **common.goodness_of_fit(common.deviance_of(cells)), **posterior.details()}
        fields |= {"model": facts | {"lists": list(cells.lists)}, "posterior": posterior.draws() | groups}
        fields |= {"notes": [*notes, *posterior.notes(), _NO_ALLOWANCE], "assumptions": _ASSUMPTIONS}
        result = common.table_result(size, cells, cells.lists, options, tables, drawn, details, **fields)
        return posterior.checked(result, "Raise --draws, or lower --classes.")

    return independent_strata(single, observed, options, facts, notes, **fields)
