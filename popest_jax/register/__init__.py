"""Who really lives in a country, from its registers; and CJS and multistate models on the same engine."""

from popest_jax.register.api import apply, fit
from popest_jax.register.data.spec import Spec
from popest_jax.register.fitting.fitted import FittedModel, load, save
from popest_jax.register.fitting.probabilities import predict
from popest_jax.register.fitting.problem import Problem, build
from popest_jax.register.models.register import CaptureModel, RegisterModel
from popest_jax.register.simulate import RegisterSimulation, simulate
from popest_jax.register.solvers.stretches import Data

__all__ = [
    "CaptureModel",
    "Data",
    "FittedModel",
    "Problem",
    "RegisterModel",
    "RegisterSimulation",
    "Spec",
    "apply",
    "build",
    "fit",
    "load",
    "predict",
    "save",
    "simulate",
]
