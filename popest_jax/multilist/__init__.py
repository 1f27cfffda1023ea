"""The size of a hidden population, from the overlaps of incomplete lists."""

from popest_jax.multilist.api import fit
from popest_jax.multilist.likelihood import Chain, Likelihood, LogLinear
from popest_jax.multilist.models.base import Effects, Model, Parameter, RateModel
from popest_jax.multilist.simulate import simulate
from popest_jax.multilist.solvers.poisson import Counts

__all__ = [
    "Chain",
    "Counts",
    "Effects",
    "Likelihood",
    "LogLinear",
    "Model",
    "Parameter",
    "RateModel",
    "fit",
    "simulate",
]
