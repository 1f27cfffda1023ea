"""People by stratum and covariates, with every value that an unknown one could have."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from popest_jax.errors import InputError
from popest_jax.formulas.design import Basis, Scored, learn_basis
from popest_jax.formulas.parsing import Formula, Values
from popest_jax.formulas.variables import read_variable
from popest_jax.multilist.data.patterns import Patterns
from popest_jax.tables import Table, name_key

UNKNOWN_WORDS = ("missing", "unknown", "not known", "not recorded", "not stated", "unspecified", "n/a", "?")

# A number with more values than this is continuous. Where it is unknown, it is drawn from so many bands.
_BANDS = 10
_MOST_LINKS = 3_000_000


class Profiles(NamedTuple):
    """A profile is a stratum with a value of each covariate. A record counts people who were written alike.

    A record has one link, to its profile, or if some value is unknown one to each that it could have.

    Attributes:
        strata: a row for each stratum, under its name, with its value in each `--by` column.
        design: the covariates' columns, centred.
        kind: profiles of one kind differ only in continuous values, and estimate together how common it is.
    """

    strata: pd.DataFrame
    stratum: Int[np.ndarray, " profile"]
    design: Float[np.ndarray, "profile column"]
    kind: Int[np.ndarray, " profile"]
    basis: Basis | None
    patterns: Patterns
    low: Float[np.ndarray, " record"]
    span: Float[np.ndarray, " record"]
    is_complete: Bool[np.ndarray, " record"]
    record: Int[np.ndarray, " link"]
    profile: Int[np.ndarray, " link"]

    @property
    def is_exact(self) -> bool:
        """Whether every count, stratum and covariate is known."""
        return bool(self.is_complete.all() and not self.span.any())


def coded_unknown(table: Table, name: str, codes: Sequence[str]) -> Bool[np.ndarray, " row"]:
    """The cells that hold one of the codes. `COLUMN=VALUE` is a code of that column alone."""
    own = [
        value if name_key(column) == name_key(name) else code
        for code in codes
        for column, _, value in [code.partition("=")]
    ]
    rows, spellings = table.spelt(name)
    return np.asarray(spellings.str.casefold().isin([code.strip().casefold() for code in own if code]))[rows]


def read_values(table: Table, name: str, codes: Sequence[str], formula: Formula | None) -> Values:
    """A covariate of the formula or, without one, a stratum. What is unknown is NaN."""
    is_known = ~coded_unknown(table, name, codes)
    known = table if is_known.all() else table.take(is_known)
    if formula is None:
        text = known.categories(name, "rename one")
        values = text.set_categories(text.categories[text.categories != ""])
    else:
        as_levels = any(
            part.as_levels and table.column(part.variables[0]) == name for part in formula.factors
        )
        values = read_variable(known, name, as_levels)
    places = np.where(is_known, np.cumsum(is_known) - 1, -1)
    if isinstance(values, pd.Categorical):
        return pd.Categorical.from_codes(np.append(values.codes.astype(int), -1)[places], values.categories)
    return np.append(values, np.nan)[places]


def build_profiles(
    table: Table,
    rows: pd.DataFrame,
    by: Mapping[str, Values],
    covariates: Mapping[str, Values],
    formula: Formula | None,
    notes: list[str],
) -> Profiles:
    """`rows` has each row's `pattern`, `low` and `span`."""
    variables = {**by, **covariates}
    coded = [pd.factorize(values, sort=name in covariates) for name, values in variables.items()]
    places = list(range(len(coded)))
    records = rows.join(pd.DataFrame({at: codes for at, (codes, _) in enumerate(coded)}, rows.index))
    records = records.groupby([*places, "pattern"], sort=False, as_index=False)[["low", "span"]].sum()
    is_complete = (records[places] >= 0).all(axis=1).to_numpy()
    if not is_complete.any():
        raise InputError(
            f"{table.name}: nobody has a known {' and '.join(variables)}. Fill it in, or go without."
        )
    bands = {}
    for at, (codes, values) in enumerate(coded):
        is_continuous = isinstance(values, np.ndarray) and len(values) > _BANDS
        if not is_continuous:
            bands[at] = np.arange(len(values))
        elif (codes < 0).any():
            middles = np.quantile(codes[codes >= 0], (np.arange(_BANDS) + 0.5) / _BANDS, method="nearest")
            bands[at] = middles[np.abs(np.arange(len(values))[:, None] - middles).argmin(axis=1)]
    links = _links(records[places], is_complete, bands)

    def numbered(frame: pd.DataFrame) -> tuple[Int[np.ndarray, " row"], pd.DataFrame]:
        if frame.columns.empty:
            return np.zeros(len(frame), int), frame.iloc[:1]
        return frame.groupby(list(frame), sort=False).ngroup().to_numpy(), frame.drop_duplicates()

    profile, profiles = numbered(links)
    stratum, strata = numbered(profiles[places[: len(by)]])
    labels = pd.DataFrame(
        {name: np.asarray(coded[at][1])[strata[at]] for at, name in enumerate(by)}, range(len(strata))
    )
    labels.index = pd.Index(["/".join(label) for label in labels.to_numpy().tolist()])
    if labels.index.has_duplicates:
        raise InputError(f"{table.name}: two groups get one name when joined by '/'. Rename one of them.")
    design, basis = np.zeros((len(profiles), 0)), None
    if formula is not None:
        taken: dict[str, Values] = {
            name: _taken(coded[at][1], profiles[at].to_numpy()) for at, name in enumerate(variables)
        }
        factors = {
            part.label: part.evaluate(lambda name: taken[table.column(name)]) for part in formula.factors
        }
        people = (records["low"] + records["span"] / 2).to_numpy() / np.bincount(links.index)
        weights = np.bincount(profile, people[links.index]) + 1e-9
        design, basis = _design(formula, Scored(factors, weights), notes)
    kind = numbered(_banded(profiles, bands))[0]
    patterns, low, span = (records[name].to_numpy() for name in ("pattern", "low", "span"))
    record = links.index.to_numpy()
    return Profiles(labels, stratum, design, kind, basis, patterns, low, span, is_complete, record, profile)


def _taken(values: object, places: Int[np.ndarray, " profile"]) -> Values:
    return values.take(places) if isinstance(values, pd.Categorical) else np.asarray(values)[places]


def _banded(frame: pd.DataFrame, bands: Mapping[int, np.ndarray]) -> pd.DataFrame:
    return pd.DataFrame({at: np.append(band, -1)[frame[at]] for at, band in bands.items()}, frame.index)


def _links(records: pd.DataFrame, is_complete: np.ndarray, bands: Mapping[int, np.ndarray]) -> pd.DataFrame:
    """Each record once for every way to complete it that the complete records like it show."""
    parts, donors = [records[is_complete]], _banded(records[is_complete], bands).drop_duplicates()
    gaps = (records < 0).to_numpy()
    for gap in np.unique(gaps[~is_complete], axis=0):
        own = records[(gaps == gap).all(axis=1)]
        unknown, known = np.flatnonzero(gap).tolist(), [at for at in bands if not gap[at]]
        offers = donors[unknown].drop_duplicates()
        if len(own) * len(offers) > _MOST_LINKS:
            raise InputError(
                "The unknown values could be filled in too many ways. Merge some strata, or "
                "put a continuous covariate in bands."
            )
        asking = _banded(own, bands)[known].reset_index(names="record")
        found = asking.merge(donors, on=known) if known else asking.merge(offers, how="cross")
        unmatched = asking[~asking["record"].isin(found["record"])].merge(offers, how="cross")
        found = pd.concat([found, unmatched])
        filled = own.loc[found["record"]].copy()
        filled[unknown] = found[unknown].to_numpy()
        parts.append(filled)
    return pd.concat(parts)


def _design(formula: Formula, scored: Scored, notes: list[str]) -> tuple[np.ndarray, Basis]:
    basis = learn_basis("--covariates", formula, [scored], notes)
    if basis.columns[0] != ():
        raise InputError(
            "--covariates needs its intercept, which the lists' own effects stand for. Remove the 0 or -1."
        )
    design = basis.matrix(scored)[:, 1:]
    return design - scored.steps @ design / scored.steps.sum(), basis
