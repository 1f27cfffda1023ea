"""Who really lives in a country, from its registers; and models of capture histories on the same engine."""

from popest_jax.register.api import apply, build, fit
from popest_jax.register.assemble import Assembly, assemble
from popest_jax.register.data import events
from popest_jax.register.data.spec import Spec
from popest_jax.register.fitting.fitted import FittedModel, load, save
from popest_jax.register.fitting.probabilities import predict
from popest_jax.register.models.base import Coefficients, Logits, Model, Regression, log
from popest_jax.register.models.cjs import CaptureModel
from popest_jax.register.models.register import RegisterModel
from popest_jax.register.simulate import RegisterSimulation, simulate
from popest_jax.register.solvers.problem import Problem
from popest_jax.register.solvers.stretches import Data

__all__ = [
    "Assembly",
    "CaptureModel",
    "Coefficients",
    "Data",
    "FittedModel",
    "Logits",
    "Model",
    "Problem",
    "RegisterModel",
    "RegisterSimulation",
    "Regression",
    "Spec",
    "apply",
    "assemble",
    "build",
    "events",
    "fit",
    "load",
    "log",
    "predict",
    "save",
    "simulate",
]
