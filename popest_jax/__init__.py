"""Estimate what cannot be counted directly: hidden populations, epidemics and register overcoverage."""

import importlib
from typing import TYPE_CHECKING, Any

from popest_jax.errors import ConvergenceError, EstimationError, InputError, PopestError

if TYPE_CHECKING:
    from popest_jax import epidemic, multilist, register
    from popest_jax.results import Result

__version__ = "0.1.0"
__all__ = [
    "ConvergenceError",
    "EstimationError",
    "InputError",
    "PopestError",
    "Result",
    "epidemic",
    "multilist",
    "register",
]


def __getattr__(name: str) -> Any:
    # JAX and pandas take seconds to import, which `popest --help` should not pay.
    if name == "Result":
        return importlib.import_module("popest_jax.results").Result
    if name in __all__:
        return importlib.import_module(f"popest_jax.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
