"""The epidemic models, one to a file. List a new one in `MODELS`, and it works by name everywhere."""

from popest_jax.epidemic.models.base import Dynamics
from popest_jax.epidemic.models.frailty import Frailty
from popest_jax.epidemic.models.network import Network
from popest_jax.epidemic.models.seir import SEIR
from popest_jax.epidemic.models.sir import SIR
from popest_jax.options import check_choice

MODELS: dict[str, Dynamics] = {model.name: model for model in (SIR(), Frailty(), Network(), SEIR())}


def dynamics_for(model: str | Dynamics) -> Dynamics:
    """The checked model that a name or an instance stands for."""
    return (model if isinstance(model, Dynamics) else MODELS[check_choice("--model", model, MODELS)]).check()
