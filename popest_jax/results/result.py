"""The result of any fit."""

import dataclasses
import platform
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from popest_jax import __version__, runtime
from popest_jax.errors import InputError, PopestError, unknown
from popest_jax.files import PathLike
from popest_jax.results import plotting, text
from popest_jax.results.strict_json import to_json_types
from popest_jax.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from xarray import DataTree

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One quantity. A limit that does not exist is None or infinite; the last three come from sampling."""

    estimate: float | None
    lower: float | None = None
    upper: float | None = None
    standard_error: float | None = None
    mean: float | None = None
    ess: float | None = None
    r_hat: float | None = None

    def to_dict(self) -> dict[str, float | None]:
        always = ("estimate", "lower", "upper")
        return {name: value for name, value in vars(self).items() if name in always or value is not None}


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Result:
    """A finished fit of any family.

    Attributes:
        headline: the answer, in plain words.
        model: what was fitted.
        estimates: each quantity, by name.
        notes: what the reader must know about the data or the fit.
        assumptions: what must hold for the estimates to be right.
        tables: further tables, by name.
        shown: the tables that printing includes.
        plots: what `plot` can draw, by name; the first is the default.
        details: further top-level entries of `to_dict`.
        provenance: the input's digest, the options and the versions.
        posterior: draws by name, after sampling.
        groups: with `by`, each group's result, or the error that it met.
        fitted: what the family's other functions need from this fit.
    """

    family: str
    headline: str
    model: Mapping[str, Any]
    estimates: Mapping[str, Estimate]
    level: float
    converged: bool = True
    log_likelihood: float | None = None
    n_parameters: int | None = None
    notes: Sequence[str] = ()
    assumptions: Sequence[str] = ()
    tables: Mapping[str, pd.DataFrame] = dataclasses.field(default_factory=dict)
    shown: Sequence[str] = ()
    plots: Mapping[str, plotting.Draw] = dataclasses.field(default_factory=dict)
    details: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    provenance: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    posterior: Mapping[str, Float[np.ndarray, "chain draw *shape"]] = dataclasses.field(default_factory=dict)
    groups: Mapping[str, "Result | PopestError"] = dataclasses.field(default_factory=dict)
    fitted: Any = None

    def __post_init__(self) -> None:
        for name in ("model", "estimates", "plots", "details", "provenance", "posterior", "groups"):
            object.__setattr__(self, name, MappingProxyType(dict(getattr(self, name))))
        for name in ("notes", "assumptions", "shown"):
            object.__setattr__(self, name, tuple(dict.fromkeys(getattr(self, name))))
        object.__setattr__(self, "tables", _Tables(self.tables))

    def __reduce__(self) -> tuple[Any, ...]:
        # Read-only mappings cannot be pickled, and a result must cross to another process.
        fields = {
            key: dict(value) if isinstance(value, Mapping) else value for key, value in vars(self).items()
        }
        return partial(Result, **fields), ()  # pyright: ignore[reportArgumentType]

    @property
    def aic(self) -> float | None:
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
            fits = [(name, group) for name, group in self.groups.items() if isinstance(group, Result)]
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

    def plot(self, kind: str | None = None, ax: "Axes | None" = None) -> "Figure":
        """Draw one of `plots`, on `ax` or on a new figure, and return the figure."""
        kind = kind or next(iter(self.plots), "")
        if kind not in self.plots:
            raise unknown("plot", kind, self.plots)
        return plotting.draw(self.plots[kind], ax)

    def to_dict(self) -> dict[str, Any]:
        """The result as strict JSON types: a value that does not exist is None."""
        content = {
            "format": FORMAT,
            "family": self.family,
            "headline": self.headline,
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
                name: group if isinstance(group, Result) else {"error": str(group)}
                for name, group in self.groups.items()
            }
        return to_json_types(content)

    def to_datatree(self) -> "DataTree":
        """The posterior draws, as ArviZ reads them.

        A name such as `log_likelihood/cases` or `sample_stats/diverging` goes to that ArviZ group.
        """
        import xarray

        if not self.posterior:
            raise InputError("This result holds no posterior draws. Fit with method='nuts'.")
        groups: dict[str, dict[str, Any]] = {}
        for path, draws in self.posterior.items():
            group, _, name = path.partition("/")
            if group not in ("log_likelihood", "posterior_predictive", "sample_stats"):
                group, name = "posterior", path
            name = name.replace("/", ".")  # A tree reads a slash as a path.
            dims = ("chain", "draw", *(f"{name}_dim_{axis}" for axis in range(draws.ndim - 2)))
            coords = {dim: np.arange(size) for dim, size in zip(dims, draws.shape, strict=True)}
            groups.setdefault(group, {})[name] = xarray.DataArray(draws, coords, dims)
        return xarray.DataTree.from_dict({group: xarray.Dataset(arrays) for group, arrays in groups.items()})

    def write(self, folder: PathLike | None) -> "Result":
        """Write `result.json`, the tables as CSV and `report.html` into a folder, if one is given."""
        if folder is not None:
            from popest_jax.results.folder import write_folder

            write_folder(self, folder)
        return self

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        from popest_jax.results.report import render_fragment

        return render_fragment(self)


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


def describe(estimate: Estimate, level: float) -> str:
    """An estimate with its interval, for a headline."""
    point = text.format_number(estimate.estimate)
    if estimate.lower is None and estimate.upper is None:
        return point
    lower, upper = text.format_number(estimate.lower), text.format_number(estimate.upper)
    bounded = estimate.upper is not None and np.isfinite(estimate.upper)
    span = f"{lower} to {upper}" if bounded else f"from {lower}, with no upper limit"
    return f"{point} ({100 * level:g}% interval {span})"


def provenance(table: Table, options: Mapping[str, Any]) -> dict[str, Any]:
    """What is needed to reproduce a fit. `options` includes the seed."""
    libraries = {name: version(name) for name in ("jax", "numpy", "numpyro", "optax", "diffrax")}
    return {
        "input": {"name": table.name, "rows": len(table), "sha256": table.digest},
        "options": dict(options),
        "device": runtime.platform(),
        "versions": {"popest-jax": __version__, "python": platform.python_version(), **libraries},
    }


def grouped(groups: Mapping[str, Result | PopestError], quantity: str, **fields: Any) -> Result:
    """One result over several groups. `fields` are those of `Result`, and override what is derived here."""
    fits = {name: group for name, group in groups.items() if isinstance(group, Result)}
    by_group = {name: fit.estimates[quantity] for name, fit in fits.items() if quantity in fit.estimates}
    derived = {
        "headline": f"Fitted {len(fits)} of {len(groups)} groups.",
        "estimates": {},
        "converged": len(fits) == len(groups) and all(fit.converged for fit in fits.values()),
        "assumptions": [sentence for fit in fits.values() for sentence in fit.assumptions],
        "plots": {"groups": partial(plotting.draw_intervals, estimates=by_group, label=quantity)},
    }
    return Result(groups=groups, **(derived | fields))
