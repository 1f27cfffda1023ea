"""What a fit says in words: its answer, what was read, its notes and its assumptions."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.models.stages import MOST_STAGES
from popest_jax.epidemic.options import Options
from popest_jax.epidemic.report.findings import Estimation, Outlook
from popest_jax.epidemic.report.tables import limits
from popest_jax.errors import first_few
from popest_jax.results import Estimate, Result, describe, format_number

_PROBABLY, _LIKELY = 0.8, 0.9
_RECENT = 0.9  # An interval is called incomplete until this share of it has been reported.
_SCALES = {"R0", "beta", "gamma", "rho", "N", "reporting", "infectious_period"}


def headline(
    found: Estimation, series: Series, course: tuple[Outlook, Mapping[str, Estimate]] | None, level: float
) -> str:
    """What the data can tell. A quantity that the prior decides is left out."""
    if found.drifting:
        sentences = [_growth(found, series, level)]
        return " ".join(sentences + (_briefing(found, series, course[0], level) if course else []))
    left_out = found.vague if found.posterior else ()

    def stated(name: str) -> str:
        estimate = found.estimates[name]
        if estimate.lower is not None and estimate.lower == estimate.upper:
            return f"fixed at {format_number(estimate.estimate)}"
        return describe(estimate, level) + ", which the data barely determine" * (name in found.vague)

    sentences = ["The data alone do not determine R0." if "R0" in left_out else f"R0 is {stated('R0')}."]
    if "R0" in left_out and "growth_rate" in found.estimates:
        sentences.append(_growth(found, series, level))
    if "N" in found.estimates and "N" not in left_out:
        sentences.append(f"The effective population is {stated('N')}.")
    elif (
        "reporting" in found.estimates
        and "reporting" not in left_out
        and not stated("reporting").startswith("fixed")
    ):
        sentences.append(f"The share of cases reported is {stated('reporting')}.")
    final = course and course[1]["final_size"]
    settled = final and (not {"N", "reporting"} & set(left_out) or (final.upper or np.inf) < 2 * series.cases)
    if final and settled and np.isfinite(final.estimate or np.inf) and not series.prevalence:
        sentences.append(
            f"The {series.cases:,.0f} cases so far are expected to end at {describe(final, level)}."
        )
    return " ".join(sentences)


def _unit(series: Series) -> str:
    return series.unit or "unit of time"


def _span(length: float, series: Series) -> str:
    number, plural = format_number(float(f"{length:.2g}" if length % 1 else length)), "s" * bool(length != 1)
    return f"{number} {series.unit}{plural}" if series.unit else f"{number} unit{plural} of time"


def _growth(found: Estimation, series: Series, level: float) -> str:
    if "growth_rate" in found.vague:
        return "The counts alone do not yet determine the growth rate."
    growth = found.estimates["growth_rate"]
    rate, lower, upper = (float(value or 0) for value in (growth.estimate, growth.lower, growth.upper))
    digits = max(1 - math.floor(math.log10(upper - lower + 1e-9)), 1) + (upper - lower >= 0.1)
    pace = (
        f"{'doubling' if rate > 0 else 'halving'} about every "
        f"{_span(math.log(2) / max(abs(rate), 1e-9), series)}"
    )
    trend = f"Infections are {pace}" if lower * upper > 0 else "Infections may be rising or falling"
    draws = found.posterior.get("growth_rate")
    if lower * upper <= 0 and draws is not None and np.mean(draws * rate > 0) > _PROBABLY:
        trend = f"Infections are probably {'rising' if rate > 0 else 'falling'}"
    return (
        f"{trend}: the growth rate per {_unit(series)} is {rate:+.{digits}f} ({100 * level:g}% interval "
        f"{lower:+.{digits}f} to {upper:+.{digits}f})."
    )


def _briefing(found: Estimation, series: Series, ahead: Outlook, level: float) -> list[str]:
    above = float(np.mean(ahead.now["R_now"] > 1))
    chance = "over 99%" if above > 0.99 else "under 1%" if above < 0.01 else f"{above:.0%}"
    if "R_now" in found.vague:
        sentences = [f"The chance that R is now above 1 is {chance}."]
    else:
        now = Estimate(
            *(round(float(value), 2) for value in limits(ahead.now["R_now"], level, whole=False).values())
        )
        sentences = [f"R now is {describe(now, level)}, and the chance that it is above 1 is {chance}."]

    def total(draws: np.ndarray) -> str:
        return describe(
            Estimate(*(float(value[0]) for value in limits(draws.sum(1, keepdims=True), level).values())),
            level,
        )

    if (
        ahead.nowcast is not None
        and (late := total(ahead.nowcast - np.nan_to_num(series.counts))).split()[0] != "0"
    ):
        sentences.append(f"Another {late} cases have happened and are yet to be reported.")
    if len(ahead.edges) > 1:
        span, draws = _span(ahead.edges[-1] - ahead.edges[0], series), ahead.forecasts[0]
        ill = f"In {span}, {total(draws[:, -1:])} are expected to be ill."
        new = f"The next {span} are expected to bring {total(draws)} cases."
        sentences.append(ill if series.prevalence else new)
    return sentences


def what_was_read(series: Series) -> str:
    """How many cases, over which dates, in which unit."""
    highest = "" if series.highs is None or series.prevalence else f" to {np.nansum(series.highs):,.0f}"
    cases = (
        f"up to {series.cases:,.0f} ill at once"
        if series.prevalence
        else f"{series.cases:,.0f}{highest} cases"
    )
    cases += "" if series.imported is None else f" and {series.imported.sum():,.0f} imported ones"
    names = {1: "days", 7: "weeks", 30: "months", 31: "months"} if series.unit == "day" else {}
    even = np.ptp(series.lengths) <= 3 * (series.step > 27) and (series.step % 1 == 0 or series.step > 27)
    steps = names.get(int(series.step), "intervals") if even else "intervals"
    first = series.spelled(
        min(series.edges[1], 1) if series.dated else series.edges[1] * (series.times is None)
    )
    read = (
        f"{cases} in {len(series.counts):,} {steps}" if series.times is None else f"{cases} with exact times"
    )
    known = f", as known on {series.spelled(series.reports.as_of)}" if series.reports else ""
    return f"{read}, from {first} to {series.spelled(series.edges[-1])}{known}. Rates are per {_unit(series)}"


def doubts(found: Estimation) -> list[str]:
    """Where the data leave the answer open."""
    said, gamma = list(found.notes), found.estimates["gamma"]
    if vague := ", ".join(found.vague):
        cause = (
            "The prior, as much as the data, decides" if found.posterior else "The data can hardly determine"
        )
        is_free = gamma.lower is None or gamma.lower != gamma.upper
        if is_free and {"R_now", "R0", "beta", "gamma"} & set(found.vague):
            remedy = (
                "Counts show how fast an outbreak grows, and R follows from that only with the "
                "generation time. "
                "If it is known, give --generation-time MEAN,SD or --fix infectious_period=VALUE."
            )
        elif found.drifting and _SCALES.issuperset(found.vague):
            remedy = (
                "Counts cannot tell a fall in transmission from a shortage of susceptibles. R now does not "
                "depend on which it is."
            )
        else:
            remedy = (
                "More of the curve, or outside knowledge through --population, --fix or --prior, would help."
            )
        said.append(f"{cause} {vague}. {remedy}")
    return said


def explanations(found: Estimation, series: Series, options: Options) -> list[str]:
    """How to read the estimates, and any option that was not taken as given."""
    said = found.dynamics.notes()
    if not options.calibration:
        said.append(
            "The intervals are not calibrated. They leave out the epidemic's own randomness, and can "
            "be far too narrow."
        )
    if "N" in found.estimates and not found.drifting:
        said.append(
            "N counts the susceptibles who would be reported if infected. Its mean can be infinite, so "
            "use the median."
        )
    if "weekday_1" in found.estimates:
        days = "Monday to Sunday" if series.dated else "days 1 to 7, 8 to 14 and so on"
        said.append(f"weekday_1 to weekday_7 are the reporting factors for {days}.")
    waits = {"The generation time": options.generation_time, "The delay": options.delay}
    for name, wait in (
        waits | {f"The delay of {name}": wait for name, wait in options.streams.items()}
    ).items():
        if wait and wait[1] < (least := wait[0] / math.sqrt(MOST_STAGES)):
            said.append(
                f"{name} was given a standard deviation of {least:.3g}, the least that its mean allows here."
            )
    return said


def outlook_notes(ahead: Outlook) -> list[str]:
    """How many of the latest counts are incomplete."""
    if ahead.completeness is None or not (late := int(np.sum(ahead.completeness < _RECENT))):
        return []
    return [
        f"{late:,} of the latest intervals are under {_RECENT:.0%} reported. That was allowed for: see "
        "the table `nowcast`."
    ]


def backtest_sentence(summary: Mapping[str, float], level: float) -> str:
    """The backtest's part of the headline."""
    return (
        f"In {summary['forecasts']:,} forecasts from earlier dates, the model's error was "
        f"{summary['relative_wis']:.2f} times "
        f"a naive forecast's, and its {100 * level:g}% intervals held {summary['coverage']:.0%} of the "
        "counts."
    )


def group_headline(table: pd.DataFrame, groups: int) -> str:
    """In how many groups R is probably above 1, and in how many below."""
    rising, falling = (table["chance_R_above_1"] > _LIKELY), (table["chance_R_above_1"] < 1 - _LIKELY)
    names = f" ({first_few(table.index[rising], limit=3)})" if rising.any() else ""
    return (
        f"Fitted {len(table):,} of {groups:,} groups. With a chance of {_LIKELY:.0%} or more, R is now "
        f"above 1 in {rising.sum():,}{names} and below 1 in {falling.sum():,}."
    )


def groups_read(groups: Sequence[Series]) -> str:
    """`what_was_read`, for all the groups together."""
    if not groups:
        return ""
    first = min(groups, key=lambda one: one.origin)
    last = max(groups, key=lambda one: one.origin + one.edges[-1])
    span = (
        f"from {first.spelled(min(first.edges[1], 1) if first.dated else first.edges[1])} to "
        f"{last.spelled(last.edges[-1])}"
    )
    return (
        f"{sum(one.cases for one in groups):,.0f} cases in {len(groups):,} groups, {span}. Rates are per "
        f"{_unit(first)}"
    )


def group_notes(fits: Mapping[str, Result]) -> list[str]:
    """What the table of groups cannot show. Each group's own notes are in its result."""
    vague = [name for name, fit in fits.items() if "R_now" in fit.details.get("decided_by_prior", ())]
    misfits = [name for name, fit in fits.items() if fit.details["misfit"]]
    said = []
    if vague:
        cause = f"The prior for the generation time largely decides R now in {first_few(vague)}."
        said.append(f"{cause} Give --generation-time.")
    if misfits:
        said.append(f"The model does not fit {first_few(misfits)}, so the intervals there are too narrow.")
    read = Counter(note for fit in fits.values() for note in fit.fitted.series.notes)
    return said + [f"In {count:,} of the groups: {note}" for note, count in read.most_common(5)]


def assumptions(found: Estimation, series: Series, options: Options) -> list[str]:
    """What the answer rests on."""
    imports = (
        "no cases are imported after the start"
        if series.imported is None
        else "imported cases are reported as local ones are"
    )
    constant = (
        f"Transmission is constant{' between the stated steps' * bool(options.changes)}, so only the fall "
        "in susceptibles slows the spread."
    )
    drifting = (
        "Transmission drifts smoothly, and goes on drifting as it has. No forecast foresees a new policy "
        "or variant."
    )
    dated = "follow infection by the stated delay" if options.delay else "are dated by their onset"
    return [
        f"One population, in which nobody is infected twice and {imports}.",
        drifting if found.drifting else constant,
        "The generation time is as stated."
        if options.generation_time
        else "Each stage of infection lasts an exponential time.",
        f"Cases {dated}, and the share that is reported does not drift.",
        "Recent counts are complete."
        if series.reports is None
        else "Reports are as late now as they have lately been.",
    ]
