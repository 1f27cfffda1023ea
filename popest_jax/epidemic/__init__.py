"""Transmission, from case counts: dynamical survival analysis with calibrated intervals."""

from popest_jax.epidemic.api import fit
from popest_jax.epidemic.dynamics import Dynamics
from popest_jax.epidemic.likelihood import Model, Observations
from popest_jax.epidemic.simulation import simulate

__all__ = ["Dynamics", "Model", "Observations", "fit", "simulate"]
