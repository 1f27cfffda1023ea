"""The result of several strata: their sorted table, subtotals and total, and their notes by kind."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np
import pandas as pd
from jaxtyping import Int

from popest_jax.errors import PopestError, first_few
from popest_jax.inference.groups import attempted
from popest_jax.multilist.data.overlaps import Observed, Overlaps
from popest_jax.multilist.data.profiles import UNKNOWN_WORDS
from popest_jax.multilist.options import Options
from popest_jax.multilist.report import common, plots
from popest_jax.results import Estimate, Result, grouped

Item = TypeVar("Item")
Groups = Mapping[str, Result | PopestError]
# The estimate of the sum of the strata at these positions.
Total = Callable[[Int[np.ndarray, " chosen"]], Estimate]

_REMEDY = "If it stands for people whose stratum is not known, give --unknown with its value."
_POOL = "--pool lets a sparse stratum borrow from the others."
_LOPSIDED = 0.95


def succeeded(found: Item | PopestError) -> Item:
    """What a stratum found, unless that is an error, which is raised."""
    if isinstance(found, PopestError):
        raise found
    return found


def independent_strata(
    single: Callable[..., Result],
    observed: Observed,
    options: Options,
    facts: Mapping[str, Any],
    notes: Sequence[str],
    **fields: Any,
) -> Result:
    """`single(name, notes, **fields)` for the one table, or for each stratum with their total."""
    if not observed.is_grouped:
        return single("", notes, **fields)
    groups = {name: attempted(single, name) for name in observed.groups}

    def total(chosen: Int[np.ndarray, " chosen"]) -> Estimate:
        fits = [succeeded(groups[name]) for name in observed.profiles.strata.index[chosen]]
        if options.method != "nuts":
            return sum_in_squares([fit.estimates["N"] for fit in fits])
        from popest_jax.inference.diagnostics import mixing, summarise

        draws = np.sum([fit.posterior["N"] for fit in fits], axis=0)
        return summarise(draws, options.level, mixing(draws))

    notes = [*notes, *[common.INDEPENDENT_STRATA] * (options.interval != "none")]
    return strata_result(groups, observed, options, total, notes, {}, model=facts, **fields)


def sum_in_squares(sizes: Sequence[Estimate]) -> Estimate:
    """The sum of independent estimates: on each side, the distances to their limits add in squares."""
    points, lowers, uppers = np.array([(size.estimate, size.lower, size.upper) for size in sizes], float).T
    total = points.sum()
    down, up = np.linalg.norm(np.maximum([points - lowers, uppers - points], 0), axis=1)
    return Estimate(*map(float, [total] if np.isnan(down) else [total, total - down, total + up]))


def _table(rows: Sequence[tuple[Any, ...]], *labels: str) -> pd.DataFrame:
    """From each row's labels, number seen and estimate. The largest come first, within each column."""
    flat = [(*first, size.estimate, size.lower, size.upper) for *first, size in rows]
    table = pd.DataFrame(flat, columns=[*labels, "seen", "N", "lower", "upper"])
    table = table.astype(dict.fromkeys(("N", "lower", "upper"), float))
    table["share_unseen"], keys = 1 - table["seen"] / table["N"], [*labels[:-1], "N", "seen"]
    return table.sort_values(keys, ascending=[key in labels for key in keys], ignore_index=True)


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
    complete = [name for name, fit in fits.items() if common.NOBODY_UNSEEN in fit.notes]

    def is_lopsided(part: Overlaps, least: float) -> bool:
        alone = part.low[np.bitwise_count(part.patterns) == 1].max(initial=0)
        return part.low.sum() >= 100 and alone > least * part.low.sum()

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
    tables = {"strata": _table([(name, seen[name], sizes[name]) for name in groups], "stratum"), **more}
    notes = [*notes, *_doubts(observed, fits), *_gathered_notes(fits)]

    counts, is_fitted = np.array(list(seen.values())), np.array([name in fits for name in groups])
    if (labels := observed.profiles.strata).shape[1] > 1:
        parts = [(by, *part) for by in labels.columns for part in labels.groupby(by).indices.items()]
        subtotals = [
            (
                by,
                level,
                counts[rows].sum(),
                total(np.asarray(rows)) if is_fitted[rows].all() else Estimate(None),
            )
            for by, level, rows in parts
        ]
        tables["subtotals"] = _table(subtotals, "by", "level")
    if is_fitted.all():
        size, lists = total(np.arange(len(groups))), observed.lists
        tables["completeness"] = common.completeness(lists, observed.whole.totals(len(lists)), size)
        sentence = common.headline(size, counts.sum(), options, f"The total over {len(groups):,} groups")
        if far := [name for name in groups if common.is_far(sizes[name], seen[name])]:
            share = sum(sizes[name].estimate or 0.0 for name in far) / (size.estimate or 1.0)
            shrunk = ", which has been shrunk" * (options.select == "auto")
            sentence += f" {share:.0%} of it rests on a huge extrapolation in {first_few(far)}{shrunk}."
            remedy = _REMEDY if options.pool else f"{_REMEDY} {_POOL}"
            notes.insert(0, f"{first_few(far)}: The lists barely overlap. {remedy}")
        details = {"observed": counts.sum(), "interval": options.interval}
        fields |= {"headline": sentence, "estimates": {"N": size}, "details": details}
        if all(fit.log_likelihood is not None for fit in fits.values()):
            fields["log_likelihood"] = sum(fit.log_likelihood or 0.0 for fit in fits.values())
            fields["n_parameters"] = sum(fit.n_parameters or 0 for fit in fits.values())
    else:
        notes = [note for note in notes if note != common.INDEPENDENT_STRATA]
        notes.insert(0, f"There is no total, as some groups have no estimate. {_POOL} {_REMEDY}")
        for error in (group for group in groups.values() if isinstance(group, PopestError)):
            error.args = (f"{error} {_POOL} {_REMEDY}",)
    fields |= {"tables": tables, "shown": [name for name in common.SHOWN if name in tables], "notes": notes}
    fields["plots"] = {"groups": partial(plots.strata, table=tables["strata"])}
    return grouped(groups, "N", family=common.FAMILY, level=options.level, summarised=True, **fields)
