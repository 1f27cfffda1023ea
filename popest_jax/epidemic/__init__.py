"""Transmission, from case counts: R now, a nowcast and forecasts, by dynamical survival analysis."""

from popest_jax.epidemic.api import fit
from popest_jax.epidemic.models.base import Dynamics, Parameter
from popest_jax.epidemic.simulate import simulate
from popest_jax.epidemic.solvers.likelihood import Model, Observations

__all__ = ["Dynamics", "Model", "Observations", "Parameter", "fit", "simulate"]
