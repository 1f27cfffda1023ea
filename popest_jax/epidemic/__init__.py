"""Transmission, from case counts: R now, a nowcast and forecasts, by dynamical survival analysis."""

import importlib
from typing import TYPE_CHECKING, Any

from popest_jax.epidemic.api import fit
from popest_jax.epidemic.models.base import Dynamics, Parameter
from popest_jax.epidemic.simulate import simulate

if TYPE_CHECKING:
    from popest_jax.epidemic.solvers.likelihood import Model, Observations

__all__ = ["Dynamics", "Model", "Observations", "Parameter", "fit", "simulate"]


def __getattr__(name: str) -> Any:
    # These two need Equinox, which the default fit should not wait for.
    if name in ("Model", "Observations"):
        return getattr(importlib.import_module("popest_jax.epidemic.solvers.likelihood"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
