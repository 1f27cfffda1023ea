"""A model's parameters as arrays, so that one compiled program fits any set of terms."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

# A set that no pattern contains: that of padding, and of the parameters of heterogeneity.
NO_SET = 1 << 30


class Columns(NamedTuple):
    """For each parameter, the pattern of its term's lists, and of those whose rates it changes.

    The first is the level (the empty pattern); those of heterogeneity come next, then the lists and terms.
    """

    sets: Int[ArrayLike, " parameter"]
    targets: Int[ArrayLike, " parameter"]


def class_effects(
    params: Float[Array, " parameter"], classes: int
) -> tuple[Float[Array, " class"], Float[Array, " class"]]:
    """Each latent class's log factor and log share. The first class is the baseline for both."""
    factors, logits = params[1:classes], params[classes : 2 * classes - 1]
    return jnp.append(0.0, factors), jax.nn.log_softmax(jnp.append(0.0, logits))
