"""Estimate what cannot be counted directly: hidden populations, epidemics and register overcoverage."""

import importlib
from typing import TYPE_CHECKING, Any

from popest_jax.errors import ConvergenceError, EstimationError, InputError, PopestError, WriteError

if TYPE_CHECKING:
    from popest_jax import epidemic, inference, multilist, register
    from popest_jax.results import Result, load

__version__ = "0.2.0"
__all__ = [
    "ConvergenceError",
    "EstimationError",
    "InputError",
    "PopestError",
    "Result",
    "WriteError",
    "epidemic",
    "inference",
    "load",
    "multilist",
    "register",
]


def __getattr__(name: str) -> Any:
    # JAX and pandas take seconds to import, which `popest --help` should not pay.
    if name in ("Result", "load"):
        return getattr(importlib.import_module("popest_jax.results"), name)
    if name in __all__:
        return importlib.import_module(f"popest_jax.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
