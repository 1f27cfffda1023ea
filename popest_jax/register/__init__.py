"""Who really lives in a country, from its registers; and CJS and multistate models on the same engine."""

from popest_jax.register.api import apply, fit
from popest_jax.register.engine import Data
from popest_jax.register.fitted import FittedModel, load, save
from popest_jax.register.models import CaptureModel, RegisterModel
from popest_jax.register.probabilities import predict
from popest_jax.register.problem import Problem, build
from popest_jax.register.simulation import RegisterSimulation, simulate
from popest_jax.register.spec import Spec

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
