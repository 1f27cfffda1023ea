"""The size of a hidden population, from the overlaps of incomplete lists."""

from popest_jax.multilist.api import fit
from popest_jax.multilist.models import Chain, LogLinear
from popest_jax.multilist.poisson import Counts
from popest_jax.multilist.simulation import simulate

__all__ = ["Chain", "Counts", "LogLinear", "fit", "simulate"]
