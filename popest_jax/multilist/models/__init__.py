"""One file a model. A model that is listed here works by name in `fit`, `simulate` and the command."""

from popest_jax.multilist.models.chain import MarkovChain
from popest_jax.multilist.models.loglinear import LogLinearModel

MODELS = {model.name: model for model in (MarkovChain, LogLinearModel)}
