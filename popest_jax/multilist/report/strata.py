"""The result of several strata: their sorted table, subtotals and total, and their notes by kind."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from popest_jax.errors import PopestError, first_few
from popest_jax.multilist.data.overlaps import Observed, Overlaps
from popest_jax.multilist.data.profiles import UNKNOWN_WORDS
from popest_jax.multilist.options import Options
from popest_jax.multilist.report import plots, tables
from popest_jax.multilist.report.notes import INDEPENDENT_STRATA, NOBODY_UNSEEN
from popest_jax.multilist.report.wording import FAMILY, SHOWN, headline, is_far
from popest_jax.results import Estimate, Result, grouped

Groups = Mapping[str, Result | PopestError]
# The estimate of the sum of the strata at these positions.
Total = Callable[[Int[np.ndarray, " chosen"]], Estimate]

_REMEDY = "If it stands for people whose stratum is not known, give --unknown with its value."
_POOL = "--pool lets a sparse stratum borrow from the others."
_LOPSIDED = 0.95


def sum_of_draws(groups: Groups, level: float, chosen: Int[np.ndarray, " chosen"]) -> Estimate:
    """A `Total` after sampling."""
    from popest_jax.inference import diagnostics

    fits = list(groups.values())
    draws = np.sum([fit.posterior["N"] for at in chosen if isinstance(fit := fits[at], Result)], axis=0)
    return diagnostics.summarise(draws, level, diagnostics.mixing(draws))


def _row(seen: float, size: Estimate) -> dict[str, Any]:
    unseen = 1 - seen / size.estimate if size.estimate else None
    return {
        "seen": seen,
        "N": size.estimate,
        "lower": size.lower,
        "upper": size.upper,
        "share_unseen": unseen,
    }


def _sorted(rows: list[dict[str, Any]], within: Sequence[str] = ()) -> pd.DataFrame:
    table = pd.DataFrame(rows).astype(dict.fromkeys(_row(0, Estimate(None)), float))
    keys = [*within, "N", "seen"]
    return table.sort_values(keys, ascending=[key in within for key in keys], ignore_index=True)


def _gathered_notes(fits: Mapping[str, Result]) -> list[str]:
    """One note for each kind that the strata have. Notes of a kind start with the same words."""
    kinds: dict[str, dict[str, str]] = {}
    for name, fit in fits.items():
        for note in fit.notes:
            kinds.setdefault(" ".join(re.sub(r"\d[\d,.]*", "#", note).split()[:3]), {})[name] = note
    gathered = []
    for notes in kinds.values():
        (first, note), *_ = notes.items()
        names = "Every stratum" if len(notes) == len(fits) > 1 else first_few(notes)
        gathered.append(
            f"{names}: {note}" if len(set(notes.values())) == 1 else f"{names}, as in {first}: {note}"
        )
    return gathered


def _doubts(observed: Observed, fits: Mapping[str, Result]) -> list[str]:
    """A stratum that is really those of unknown stratum shows in its name, or in being on one list alone."""
    labels, words = observed.profiles.strata, [*UNKNOWN_WORDS, "na"]
    named = labels.index[labels.map(str.casefold).isin(words).any(axis=1)].tolist()
    complete = [name for name, fit in fits.items() if NOBODY_UNSEEN in fit.notes]

    def is_lopsided(part: Overlaps, least: float) -> bool:
        return (
            part.low.sum() >= 100
            and part.low[np.bitwise_count(part.patterns) == 1].max(initial=0) > least * part.low.sum()
        )

    lopsided = [name for name, part in observed.groups.items() if is_lopsided(part, _LOPSIDED)]
    kinds = (
        (named, f"The name suggests that it is no real stratum. {_REMEDY}"),
        (
            lopsided * (not is_lopsided(observed.whole, 0.8)),
            f"Nearly everyone is on one list alone. {_REMEDY}",
        ),
        (complete, f"It is unlikely to be complete, so the total is too low. {_REMEDY} {_POOL}"),
    )
    return [f"{first_few(names)}: {sentence}" for names, sentence in kinds if names]


def strata_result(
    groups: Groups,
    observed: Observed,
    options: Options,
    total: Total,
    notes: Sequence[str],
    more: Mapping[str, pd.DataFrame],
    **fields: Any,
) -> Result:
    """The strata's results, and their total when every one has a result. `more` are further tables."""
    fits = {name: group for name, group in groups.items() if isinstance(group, Result)}
    seen = {name: float(np.sum(part.low + part.span / 2)) for name, part in observed.groups.items()}
    seen |= {name: fit.details["observed"] for name, fit in fits.items()}
    sizes = {name: fits[name].estimates["N"] if name in fits else Estimate(None) for name in groups}
    found = {
        "strata": _sorted([{"stratum": name} | _row(seen[name], sizes[name]) for name in groups]),
        **more,
    }
    notes = [*notes, *_doubts(observed, fits), *_gathered_notes(fits)]

    counts, is_fitted, labels = (
        np.array(list(seen.values())),
        np.isin(list(groups), list(fits)),
        observed.profiles.strata,
    )
    subtotals = [
        {"by": column, "level": level}
        | _row(counts[chosen].sum(), total(chosen) if is_fitted[chosen].all() else Estimate(None))
        for column in (labels.columns if labels.shape[1] > 1 else ())
        for level, chosen in (
            (level, np.asarray(rows)) for level, rows in labels.groupby(column).indices.items()
        )
    ]
    if subtotals:
        found["subtotals"] = _sorted(subtotals, ["by"])
    if is_fitted.all():
        size, is_shrunk = total(np.arange(len(groups))), options.select == "auto"
        found["completeness"] = tables.completeness(
            observed.lists, observed.whole.totals(len(observed.lists)), size
        )
        sentence = headline(
            size, counts.sum(), options.level, is_shrunk, f"The total over {len(groups):,} groups"
        )
        if far := [name for name in groups if is_far(sizes[name], seen[name])]:
            share = sum(sizes[name].estimate or 0.0 for name in far) / (size.estimate or 1.0)
            shrunk = ", which has been shrunk" * is_shrunk
            sentence += f" {share:.0%} of it rests on a huge extrapolation in {first_few(far)}{shrunk}."
            notes.insert(
                0, f"{first_few(far)}: The lists barely overlap. {_REMEDY}" + f" {_POOL}" * (not options.pool)
            )
        fields |= {
            "headline": sentence,
            "estimates": {"N": size},
            "details": {"observed": counts.sum(), "interval": options.interval},
        }
        if all(fit.log_likelihood is not None for fit in fits.values()):
            fields["log_likelihood"] = sum(fit.log_likelihood or 0.0 for fit in fits.values())
            fields["n_parameters"] = sum(fit.n_parameters or 0 for fit in fits.values())
    else:
        notes = [note for note in notes if note != INDEPENDENT_STRATA]
        notes.insert(0, f"There is no total, as some groups have no estimate. {_POOL} {_REMEDY}")
        groups = {name: _with_remedies(group) for name, group in groups.items()}
    drawn = {"groups": partial(plots.strata, table=found["strata"])}
    shown = [name for name in SHOWN if name in found]
    return grouped(
        groups,
        "N",
        family=FAMILY,
        level=options.level,
        notes=notes,
        tables=found,
        shown=shown,
        plots=drawn,
        summarised=True,
        **fields,
    )


def _with_remedies(group: Result | PopestError) -> Result | PopestError:
    if isinstance(group, PopestError):
        group.args = (f"{group} {_POOL} {_REMEDY}",)
    return group
