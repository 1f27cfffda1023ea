"""What a fit says in words: its answer, its notes and its assumptions."""

import calendar
from collections.abc import Mapping

import numpy as np

from popest_jax.epidemic.dynamics import MODELS
from popest_jax.epidemic.estimation import Estimation
from popest_jax.epidemic.quantities import quantities
from popest_jax.epidemic.series import Series, spelled
from popest_jax.epidemic.settings import Settings
from popest_jax.results import Estimate, describe, format_number

_RIVAL_PEAK = 3.0


def headline(found: Estimation, series: Series, totals: Mapping[str, Estimate], level: float) -> str:
    estimates = found.estimates

    def stated(name: str) -> str:
        if estimates[name].lower is not None and estimates[name].lower == estimates[name].upper:
            return f"fixed at {format_number(estimates[name].estimate)}"
        caveat = "the prior largely decides" if found.posterior else "the data barely determine"
        return describe(estimates[name], level) + f", which {caveat}" * (name in found.vague)

    sentences = [f"R0 is {stated('R0')}."]
    if "N" in estimates:
        sentences.append(f"The effective population is {stated('N')}.")
    elif "total" in found.target.coordinates.names:
        sentences.append(f"The share of cases reported is {stated('reporting')}.")
    if totals:
        sentences.append(
            f"The {series.cases:,.0f} cases so far are expected to end at "
            f"{describe(totals['final_size'], level)}."
        )
    return " ".join(sentences)


def timed(estimate: Estimate, series: Series) -> dict[str, str]:
    """A time and its interval as the data write times."""
    return {
        name: "after the horizon" if value is None or np.isinf(value) else spelled(value, series.dated)
        for name, value in (
            ("estimate", estimate.estimate),
            ("lower", estimate.lower),
            ("upper", estimate.upper),
        )
    }


def notes(found: Estimation, series: Series, settings: Settings) -> list[str]:
    return [*_doubts(found), *_explanations(found, series, settings)]


def _doubts(found: Estimation) -> list[str]:
    """Where the data leave the answer open."""
    target, said = found.target, []
    if vague := ", ".join(found.vague):
        cause = (
            "The prior, as much as the data, decides" if found.posterior else "The data can hardly determine"
        )
        free_period = "gamma" in target.coordinates.names and {"R0", "beta", "gamma"} & set(found.vague)
        remedy = (
            "Counts show how fast an outbreak grows, but seldom beta and gamma apart. "
            "If the infectious period is "
            "known, fix it with --fix infectious_period=VALUE."
            if free_period
            else "More of the curve, or outside knowledge through --population, --fix or --prior, would help."
        )
        said.append(f"{cause} {vague}. {remedy}")
    rivals = [peak.mode for peak in found.peaks if peak.value > found.peaks[0].value - _RIVAL_PEAK]
    if len(rivals) > 1 and np.ptp(np.log(r0 := np.sort(quantities(target, np.array(rivals))["R0"]))) > 0.3:
        scope = (
            "The intervals span them."
            if found.posterior
            else "The intervals describe only the best; --method nuts spans them."
        )
        said.append(
            "Separate values of R0 fit about equally well: "
            f"near {' and '.join(f'{value:.2g}' for value in r0)}. {scope}"
        )
    if target.complete and found.posterior:
        complete = target.is_complete(found.posterior.values["reporting"]).mean()
        if 0.05 < complete < 0.95:
            said.append(
                f"The chance that every case is reported is about {complete:.0%}, against "
                f"{target.complete:.0%} in the prior. If you know the share, give it with --reporting."
            )
    if edge := [
        name
        for name in ("nu", "cv", "reporting")
        if name in found.estimates and found.estimates[name].lower is None
    ]:
        said.append(
            f"The estimate of {' and '.join(edge)} is at the edge of its range, and has no interval. "
            "The other intervals take it as known; --method nuts does not."
        )
    return said


def _explanations(found: Estimation, series: Series, settings: Settings) -> list[str]:
    target, said = found.target, []
    if not settings.calibration:
        said.append(
            "The intervals are not calibrated. "
            "They leave out the epidemic's own randomness, and can be far too narrow."
        )
    if target.model.dynamics is MODELS["network"]:
        said.append(
            "Counts cannot tell the network model from SIR: they follow the same curve. "
            "Here beta is the mean degree "
            "times the rate per contact, and gamma is the rate per contact plus the removal rate."
        )
        if settings.degree is None and settings.calibration:
            said.append(
                "Without --degree the intervals allow for as much randomness as SIR has, "
                "which is the most that a network can."
            )
    if "N" in found.estimates:
        said.append(
            "N counts the susceptibles who would be reported if infected. "
            "Its mean can be infinite, so use the median."
        )
    if settings.weekday:
        days = (
            f"{calendar.day_name[0]} to {calendar.day_name[6]}"
            if series.dated
            else "days 1 to 7, 8 to 14 and so on"
        )
        said.append(f"weekday_1 to weekday_7 are the reporting factors for {days}.")
    return said


def assumptions(found: Estimation, series: Series) -> list[str]:
    changes = found.target.coordinates.changes
    return [
        "One closed population, in which nobody is infected twice and no cases are imported after the start.",
        f"Transmission is constant{' between the stated steps' * (changes > 0)}, "
        "so only the fall in susceptibles slows the spread.",
        "Each stage of infection lasts an exponential time.",
        "Cases are dated by their onset, and the share that is reported does not drift.",
        f"Rates are per {'day' if series.dated else 'unit of the time in the data'}.",
    ]
