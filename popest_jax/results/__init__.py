"""Results out: one result type, shown in a terminal, a notebook, JSON and a report."""

from popest_jax.results.plotting import Draw, panels
from popest_jax.results.result import Estimate, Result, describe, grouped, provenance
from popest_jax.results.simulation import Simulation
from popest_jax.results.text import format_number

__all__ = [
    "Draw",
    "Estimate",
    "Result",
    "Simulation",
    "describe",
    "format_number",
    "grouped",
    "panels",
    "provenance",
]
