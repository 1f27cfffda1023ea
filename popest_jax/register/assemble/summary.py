"""What assembling found: its tables, its notes and the starting spec."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from popest_jax.errors import InputError, first_few
from popest_jax.register.assemble.sources import Sources
from popest_jax.register.data.spec import Spec
from popest_jax.results.strict_json import to_json_types

FORMAT = 1
EVENT_COLUMNS = {
    "death": "died",
    "emigration": "emigrated",
    "reimmigration": "returned",
    "struck_off": "removed",
}
_LINKAGE = (
    "rows",
    "unlinked_rows",
    "unlinked_ids",
    "undated_rows",
    "rows_outside_years",
    "years_while_unlisted",
)
# Unlinked records make present people look absent, nearly point for point.
_MANY_UNLINKED = 0.005


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Assembly:
    """A panel on disk, ready for `register.fit(assembly.data, assembly.spec)`.

    Attributes:
        data: the path of the panel, one row for each person and year.
        spec: a spec that names its columns. It is also written as `spec.toml`.
        linkage: for each source, its rows and those that could not be used.
        years: for each year, the people listed, the events, and the listed people on each register.
        notes: what the reader must know about the files.
    """

    data: Path
    spec: Spec
    headline: str
    linkage: pd.DataFrame
    years: pd.DataFrame
    notes: Sequence[str]

    def to_dict(self) -> dict[str, Any]:
        """Everything above, as JSON types."""
        return to_json_types(
            {"format": FORMAT, **vars(self), "data": str(self.data), "spec": self.spec.to_dict()}
        )

    def __repr__(self) -> str:
        tables = (table.to_string(index=False) for table in (self.linkage, self.years))
        notes = ["Notes\n" + "\n".join(f"- {note}" for note in self.notes)] * bool(self.notes)
        fit = f"Next: popest register fit {self.data} --spec {self.data.with_name('spec.toml')}"
        return "\n\n".join([self.headline, *tables, *notes, fit])


class Tally:
    """Counts that grow as the files are read and the panel is written."""

    def __init__(self, sources: Sources) -> None:
        self.sources = sources
        self.by_source: dict[str, Counter[str]] = defaultdict(Counter)
        self.by_year: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(sources.years), int))
        self.people: Counter[str] = Counter()
        self.odd: Counter[str] = Counter()
        self.is_snapshots = False
        self.notes: list[str] = []

    def check(self) -> None:
        """Refuse a panel in which a year or a register is empty."""
        years = np.array(self.sources.years)
        if not (listed := self.by_year["listed"] > 0).all():
            raise InputError(
                f"Nobody is listed at the end of {first_few(years[~listed], limit=12)}. Check years, and the "
                "files and dates under [population]."
            )
        for name in self.sources.registers:
            if not self.by_year[name].any():
                raise InputError(
                    f"[registers.{name}] has no record of a listed person from {years[0]} to {years[-1]}. "
                    "Check its years, amount and where, or leave it out."
                )

    def assembly(self, data: Path) -> Assembly:
        years = self.sources.years
        linkage = [
            {"source": section, **{name: counts[name] for name in _LINKAGE}}
            for section, counts in self.by_source.items()
        ]
        headline = (
            f"Assembled {self.people['rows']:,} person-years of {self.people['in the panel']:,} people, "
            f"from {years[0]} to {years[-1]}, on {len(self.sources.registers)} registers. "
            f"{sum(row['unlinked_rows'] for row in linkage):,} of "
            f"{sum(row['rows'] for row in linkage[1:]):,} records did not link."
        )
        yearly = pd.DataFrame({"year": years, **self.by_year})
        return Assembly(data, self._spec(), headline, pd.DataFrame(linkage), yearly, self._notes())

    def _running(self) -> dict[str, np.ndarray]:
        return {name: np.array(self.sources.years)[self.by_year[name] > 0] for name in self.sources.registers}

    def _spec(self) -> Spec:
        sources, whole = self.sources, (self.sources.years[0], self.sources.years[-1])
        spans = {name: (int(years[0]), int(years[-1])) for name, years in self._running().items()}
        return Spec(
            id="id",
            time="year",
            birth_time="birth_year" if sources.records("birth") and not self.people["no birth"] else None,
            first_year="stock" if self.people["in the stock"] else "arrivals",
            entry_time="entry_year" if sources.records("arrival") else None,
            registers=list(sources.registers),
            false_positives=[name for name, source in sources.registers.items() if source.false_positives],
            events={
                event: name for event, name in EVENT_COLUMNS.items() if np.any(self.by_year.get(name, 0))
            },
            register_years={name: span for name, span in spans.items() if span != whole},
            known_presence="known_present" if sources.known_presence else None,
        )

    def _notes(self) -> list[str]:
        sources, people, notes = self.sources, self.people, list(dict.fromkeys(self.notes))
        for section, counts in self.by_source.items():
            if counts["unlinked_rows"] > _MANY_UNLINKED * counts["rows"]:
                notes.append(
                    f"{counts['unlinked_rows'] / counts['rows']:.1%} of the rows of [{section}] have an id "
                    "that is not in the population: see unlinked.csv. If they belong to listed people, "
                    "overcoverage will be too high."
                )
            if counts["undated_rows"]:
                notes.append(
                    f"Rows of [{section}] with no date, or that end before they start: "
                    f"{counts['undated_rows']:,} (not used)."
                )
        for name, years in self._running().items():
            if len(years) < len(sources.years):
                empty = first_few(np.setdiff1d(np.array(sources.years), years), limit=12)
                is_gap = len(years) <= years[-1] - years[0]
                then = "Is a file missing?" if is_gap else "The spec says that it did not run then."
                notes.append(f"No listed person is on {name!r} in {empty}. {then}")
        if self.is_snapshots and not sources.records("death"):
            notes.append(
                "No dates of death are named, so everyone who leaves the list counts as an emigrant."
            )
        if not self.is_snapshots and not sources.records("arrival"):
            notes.append("No arrivals are named, so everyone is listed from birth, or from the first year.")
        counted = {
            "People who are not listed at the end of any year": (people["never listed"], "not in the panel"),
            "People with no date of birth": (people["no birth"], "the spec leaves birth_time out"),
            "People with no date of arrival or birth": (
                people["no entry"],
                "entry_year is the year before the first",
            ),
            **{what[0].upper() + what[1:]: (count, "not used") for what, count in self.odd.items()},
        }
        return notes + [f"{what}: {count:,} ({then})." for what, (count, then) in counted.items() if count]
