"""What a finished fit holds, as a table of estimates and as JSON."""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax.errors import PopestError
from popest_jax.results.estimate import Estimate
from popest_jax.results.plotting import Draw
from popest_jax.results.strict_json import to_json_types

FORMAT = 1


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Record:
    """What a finished fit holds. `Result` adds the ways to show and to write it.

    Attributes:
        headline: the answer, in plain words.
        read: what was read: how many people, animals or cases, over which dates, in which unit.
        columns: the role of each column of the input.
        model: what was fitted.
        estimates: each quantity, by name.
        notes: what the reader must know about the data or the fit.
        assumptions: what must hold for the estimates to be right.
        tables: further tables, by name.
        shown: the tables that printing includes.
        plots: what `plot` can draw, by name; the first is the default.
        details: further top-level entries of `to_dict`.
        provenance: the input's digest, the options and the versions.
        posterior: draws by name, after sampling. See `Result.to_datatree`.
        thinning: for a group of `posterior` that holds only every k-th draw, k.
        groups: with `by`, each group's result, or the error that it met.
        summarised: the result's own tables and notes speak for its groups, whose own are then not printed.
        fitted: what the family's other functions need from this fit.
    """

    family: str
    headline: str
    model: Mapping[str, Any]
    estimates: Mapping[str, Estimate]
    level: float
    read: str = ""
    columns: Mapping[str, str] = dataclasses.field(default_factory=dict)
    converged: bool = True
    log_likelihood: float | None = None
    n_parameters: int | None = None
    notes: Sequence[str] = ()
    assumptions: Sequence[str] = ()
    tables: Mapping[str, pd.DataFrame] = dataclasses.field(default_factory=dict)
    shown: Sequence[str] = ()
    plots: Mapping[str, Draw] = dataclasses.field(default_factory=dict)
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    provenance: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    posterior: Mapping[str, Float[np.ndarray, "chain draw *shape"]] = dataclasses.field(default_factory=dict)
    thinning: Mapping[str, int] = dataclasses.field(default_factory=dict)
    groups: Mapping[str, Self | PopestError] = dataclasses.field(default_factory=dict)
    summarised: bool = False
    fitted: Any = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, Mapping) and name != "fitted":
                object.__setattr__(self, name, MappingProxyType(dict(value)))
        for name in ("notes", "assumptions", "shown"):
            object.__setattr__(self, name, tuple(dict.fromkeys(getattr(self, name))))
        object.__setattr__(self, "tables", _Tables(self.tables))

    def __reduce__(self) -> tuple[Any, ...]:
        # Read-only mappings cannot be pickled, and a result must cross to another process.
        fields: dict[str, Any] = {
            key: dict(value) if isinstance(value, Mapping) else value for key, value in vars(self).items()
        }
        return partial(type(self), **fields), ()

    @property
    def aic(self) -> float | None:
        """Akaike's criterion, where there is a likelihood."""
        if self.log_likelihood is None or self.n_parameters is None:
            return None
        return 2 * self.n_parameters - 2 * self.log_likelihood

    @property
    def failures(self) -> dict[str, PopestError]:
        """The groups that have no result, with the reason."""
        return {name: group for name, group in self.groups.items() if isinstance(group, PopestError)}

    def summary(self) -> pd.DataFrame:
        """One row per quantity; with groups, one per group and quantity, and then those of the whole."""
        if self.groups:
            fits = [(name, group) for name, group in self.groups.items() if isinstance(group, Record)]
            rows = [
                ((name, key), value)
                for name, fit in [*fits, ("(all)", self)]
                for key, value in fit.estimates.items()
            ]
            index = pd.MultiIndex.from_tuples([key for key, _ in rows], names=["group", "quantity"])
        else:
            rows = list(self.estimates.items())
            index = pd.Index(list(self.estimates), name="quantity")
        return pd.DataFrame([value.to_dict() for _, value in rows], index, dtype=float)

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON types: a value that does not exist is None."""
        content = {
            "format": FORMAT,
            "family": self.family,
            "headline": self.headline,
            "read": self.read,
            "columns": self.columns,
            "model": self.model,
            "converged": self.converged,
            "log_likelihood": self.log_likelihood,
            "n_parameters": self.n_parameters,
            "aic": self.aic,
            "level": self.level,
            "estimates": self.estimates,
            **self.details,
            "notes": self.notes,
            "assumptions": self.assumptions,
            "tables": self.tables,
            "provenance": self.provenance,
        }
        if self.groups:
            content["groups"] = {
                name: group if isinstance(group, Record) else {"error": str(group)}
                for name, group in self.groups.items()
            }
        return to_json_types(content)


class _Tables(Mapping[str, pd.DataFrame]):
    """Hands out copies, so that editing a table cannot change the result."""

    def __init__(self, tables: Mapping[str, pd.DataFrame]) -> None:
        self._tables = dict(tables)

    def __getitem__(self, name: str) -> pd.DataFrame:
        return self._tables[name].copy(deep=False)

    def __iter__(self) -> Any:
        return iter(self._tables)

    def __len__(self) -> int:
        return len(self._tables)

    def __repr__(self) -> str:
        return f"<tables: {', '.join(self._tables)}>"
