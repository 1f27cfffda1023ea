"""The result of any fit."""

import platform
from collections.abc import Mapping
from functools import cache, partial
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from popest_jax import __version__, runtime
from popest_jax.errors import InputError, PopestError, WriteError, unknown
from popest_jax.files import PathLike
from popest_jax.results import folder as folders
from popest_jax.results import html, plotting, text
from popest_jax.results.record import Record
from popest_jax.tables import Table

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from xarray import DataTree

_ARVIZ_GROUPS = ("log_likelihood", "posterior_predictive", "sample_stats", "observed_data")


class Result(Record):
    """A finished fit of any family. It prints its answer first, and its fields are those of `Record`."""

    def plot(self, kind: str | None = None, ax: "Axes | None" = None) -> "Figure":
        """Draw one of `plots`, on `ax` or on a new figure, and return the figure."""
        kind = kind or next(iter(self.plots), "")
        if kind not in self.plots:
            raise unknown("plot", kind, self.plots)
        return plotting.draw(self.plots[kind], ax)

    def to_datatree(self) -> "DataTree":
        """The posterior draws, as ArviZ reads them.

        A name such as `log_likelihood/cases`, `observed_data/cases` or `sample_stats/diverging` goes to that
        ArviZ group. Draws keep their numbers in a group that holds only some of them.
        """
        import xarray

        if not self.posterior:
            raise InputError("This result holds no posterior draws. Fit with method='nuts'.")
        groups: dict[str, dict[str, Any]] = {}
        for path, draws in self.posterior.items():
            group, _, name = path.partition("/")
            if group not in _ARVIZ_GROUPS:
                group, name = "posterior", path
            name = name.replace("/", ".")  # A tree reads a slash as a path.
            sample = () if group == "observed_data" else ("chain", "draw")
            dims = (*sample, *(f"{name}_dim_{axis}" for axis in range(draws.ndim - len(sample))))
            coords = {dim: np.arange(size) for dim, size in zip(dims, draws.shape, strict=True)}
            if sample:
                coords["draw"] = coords["draw"] * self.thinning.get(group, 1)
            groups.setdefault(group, {})[name] = xarray.DataArray(draws, coords, dims)
        return xarray.DataTree.from_dict({group: xarray.Dataset(arrays) for group, arrays in groups.items()})

    def write(self, folder: PathLike | None, overwrite: bool = False) -> Self:
        """Write `result.json`, the tables as CSV and `report.html` into a folder, if one is given.

        Args:
            overwrite: replace files that this product did not write, or that have changed since.

        Raises:
            WriteError: with this result as its `result`, so that the work is not lost.
        """
        try:
            if folder is not None:
                folders.write_folder(self, folder, overwrite)
        except WriteError as error:
            error.result = self
            raise
        return self

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        return html.render_fragment(self)


def load(folder: PathLike) -> Result:
    """Open a result that `--out` or `Result.write` wrote, with its estimates, tables and notes.

    Plots stay in the folder's report, and posterior draws are not stored.

    Args:
        folder: the folder, its `result.json`, or a file that holds the output of `--json`.
    """
    return folders.read_folder(Result, folder)


def provenance(table: Table, options: Mapping[str, Any]) -> dict[str, Any]:
    """What is needed to reproduce a fit. `options` includes the seed."""
    return {
        "input": {"name": table.name, "rows": len(table), "sha256": table.digest},
        "options": dict(options),
        "device": runtime.platform(),
        "versions": dict(_versions()),
    }


@cache
def _versions() -> dict[str, str]:
    libraries = {name: version(name) for name in ("jax", "numpy", "numpyro", "optax", "diffrax")}
    return {"popest-jax": __version__, "python": platform.python_version(), **libraries}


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
