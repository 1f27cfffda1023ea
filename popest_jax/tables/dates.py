"""Dates as people write them, under one order of day, month and year."""

import calendar
import datetime
import functools
import re

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from popest_jax.tables.numbers import narrowed

DATE_ORDERS = ("dmy", "mdy", "ymd")

MONTHS = {
    spelling: number
    for number, name in enumerate(
        "january february march april may june july august september october november december".split(),  # noqa: SIM905
        start=1,
    )
    for spelling in (name, name[:3], name[:4])
}
_WEEKDAY = re.compile(r"\b(mon|tue|wed|thu|fri|sat|sun)[a-z]*\b")
_CLOCK = re.compile(
    r"[ t:]+(\d{1,2}):(\d\d)(?::(\d\d(?:\.\d+)?))?\s*([ap]m)?\s*(?:z|utc|[-+]\d\d(?::?\d\d)?)?$"
)
_ISO_DAY = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2}")
_ISO_WEEK = re.compile(r"(\d{4})[- ]?w(\d{1,2})")
_UNITS = re.compile("[年月日년월일]")
_COMPACT = re.compile(r"(\d{4})(\d\d)(\d\d)")


def parse_dates(spellings: pd.Index, order: str) -> Shaped[np.ndarray, " spelling"]:
    """The datetime64 of each spelling under one order, or NaT where it is not a date."""
    texts = narrowed(spellings.astype("str")).str.lower()
    return np.array([_parse(text, order) for text in texts], dtype="datetime64[s]")


@functools.lru_cache(2**18)
def _parse(text: str, order: str) -> datetime.datetime | None:
    seconds = 0.0
    if clock := _CLOCK.search(text):
        hour = int(clock[1]) % 12 + 12 * (clock[4] == "pm") if clock[4] else int(clock[1])
        seconds = 3600 * hour + 60 * int(clock[2]) + float(clock[3] or 0)
        text = text[: clock.start()]
    try:
        if _ISO_DAY.fullmatch(text):
            return datetime.datetime.fromisoformat(text) + datetime.timedelta(seconds=seconds)
        if week := _ISO_WEEK.fullmatch(text):
            # A count covers the interval that ends at its date, so a week stands for its last day.
            return datetime.datetime.fromisocalendar(int(week[1]), int(week[2]), calendar.SUNDAY + 1)
        return _calendar_day(text, order) + datetime.timedelta(seconds=seconds)
    except (ValueError, OverflowError):
        return None


def _calendar_day(text: str, order: str) -> datetime.datetime:
    text = re.sub(r"(?<=\d)(st|nd|rd|th)\b", "", _WEEKDAY.sub("", _UNITS.sub(" ", text)))
    compact = _COMPACT.fullmatch(text)
    parts = list(compact.groups()) if compact else re.findall(r"\d+|[^\W\d]+", text)
    first, second, third = parts
    if first.isdigit() and len(first) == 4:
        order = "ymd"
    elif first in MONTHS:
        order = "mdy"
    elif second in MONTHS:
        order = "dmy"
    fields = dict(zip(order, (first, second, third), strict=True))
    if len(fields["y"]) not in (2, 4):
        raise ValueError(text)
    year = int(fields["y"])
    if len(fields["y"]) == 2:
        year += 1900 if year >= 69 else 2000  # The POSIX rule.
    return datetime.datetime(year, MONTHS.get(fields["m"]) or int(fields["m"]), int(fields["d"]))
