"""The result of a given or a chosen model."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from popest_jax.errors import PopestError
from popest_jax.multilist.data.overlaps import Observed
from popest_jax.multilist.data.patterns import Fitted
from popest_jax.multilist.fitting.search.chosen import Chosen
from popest_jax.multilist.fitting.search.diagnostics import cell_deviances, degrees_of_freedom
from popest_jax.multilist.models.specification import Specification
from popest_jax.multilist.options import Options
from popest_jax.multilist.report import common, plots, search_notes, search_tables
from popest_jax.multilist.report.strata import independent_strata, succeeded
from popest_jax.results import Draw, Result, describe

if TYPE_CHECKING:
    from popest_jax.multilist.fitting.sampling import Sampled

_MOST_CELLS = 1024
_NOT_CHECKED = (
    "The goodness-of-fit test and the fits without each list would be slow here, and were not run. "
    "Ask for them with --diagnostics."
)


def search_result(
    chosen: Mapping[str, Chosen | PopestError],
    sampled: "Mapping[str, Sampled | PopestError]",
    is_checked: bool,
    model: Specification,
    observed: Observed,
    options: Options,
    notes: Sequence[str],
    **fields: Any,
) -> Result:
    """`sampled` is empty without NUTS. `fields` are further ones of the `Result`."""

    def single(name: str, notes: Sequence[str] = (), **fields: Any) -> Result:
        return _single_result(succeeded(chosen[name]), succeeded(sampled.get(name)), notes, **fields)

    notes = [*notes, *[_NOT_CHECKED] * (not is_checked and options.diagnostics is None)]
    facts = common.model_facts(model, [str(term) for term in model.terms], options.select)
    return independent_strata(single, observed, options, facts, notes, **fields)


def _single_result(chosen: Chosen, sampled: "Sampled | None", notes: Sequence[str], **fields: Any) -> Result:
    space, fit, options, replicates = chosen.space, chosen.fit, chosen.options, chosen.replicates
    estimates = sampled.posterior.estimates(options.level) if sampled else chosen.estimates()
    size, tables = estimates["N"], search_tables.tables(chosen)
    # Every cell that can be seen is shown or, of very many, those that hold or expect someone.
    shown = space.possible & (space.patterns != 0)
    shown &= (shown.sum() <= _MOST_CELLS) | (fit.filled > 0) | (fit.means > 0.5)
    cells = Fitted(space.model.lists, space.patterns[shown], fit.filled[shown], fit.means[shown])
    if chosen.tally.span.any():
        tables["residuals"] = common.residuals(cells).assign(suppressed=chosen.tally.span[0, shown] > 0)
    notes = [*notes, *search_notes.notes(chosen, tables)]
    headline = common.headline(size, float(fit.observed), options)
    test = float(cell_deviances(fit).sum()), degrees_of_freedom(space, fit), chosen.goodness
    details = {"bic": float(fit.bic), **common.goodness_of_fit(*test)}

    drawn: dict[str, Draw] = {}
    if chosen.profile and chosen.profile.settled:
        drawn["profile"] = partial(plots.profile, curve=chosen.profile, level=options.level)
    if "models" in tables:
        drawn["models"] = partial(plots.models, table=tables["models"], chosen=float(fit.size))
    if replicates is not None:
        fields["fitted"] = sizes = replicates[:, 0]
        drawn["bootstrap"] = partial(plots.spread, sizes=sizes, size=size, what="Replicates")
        details["bootstrap"] = {"replicates": len(sizes), "infinite": int(np.isinf(sizes).sum())}
    if "N_averaged" in estimates:
        headline += f" Averaged over all models, it is {describe(estimates['N_averaged'], options.level)}."
    if sampled:
        posterior, groups = sampled
        drawn["posterior"] = partial(plots.spread, sizes=posterior.values["N"], size=size, what="Draws")
        details |= posterior.details()
        fields["posterior"] = posterior.draws() | groups
        notes += [*posterior.notes(), "The likelihood, coefficients and residuals are those of the best fit."]
    fields |= {"headline": headline, "estimates": estimates, "notes": notes}
    fields |= {"log_likelihood": float(fit.log_likelihood), "n_parameters": int(fit.n_parameters)}
    fields["model"] = common.model_facts(space.model, space.term_names(fit.mask), options.select)
    fields["assumptions"] = list(common.assumptions(space.model))
    result = common.table_result(size, cells, space.model.used, options, tables, drawn, details, **fields)
    return sampled.posterior.checked(result) if sampled else result
