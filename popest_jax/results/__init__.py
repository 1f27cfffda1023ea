"""Results out: one result type, shown in a terminal, a notebook, JSON and a report."""

from popest_jax.results.estimate import Estimate, describe, format_number
from popest_jax.results.folder import check_folder
from popest_jax.results.plotting import Draw, panels
from popest_jax.results.result import Result, grouped, load, provenance
from popest_jax.results.simulation import Simulation

__all__ = [
    "Draw",
    "Estimate",
    "Result",
    "Simulation",
    "check_folder",
    "describe",
    "format_number",
    "grouped",
    "load",
    "panels",
    "provenance",
]
