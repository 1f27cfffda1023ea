"""Ways in which people differ in how readily they are listed, which apply to any model.

Darroch adds a multiple of |S|^2 / 2 to log mu_S, and Chao adds max(|S| - m, 0) for each m from 2.
Classes mix copies of a model whose rates or odds differ by one factor.
A frailty does the same with a smooth law for that factor.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

Scalar = Float[Array, ""]

# The prior standard deviation of a class's log factor, when sampling or where the likelihood has no maximum.
CLASS_SCALE = 1.5


def heterogeneity_columns(name: str | None, n_lists: int) -> Float[np.ndarray, "size column"]:
    """The columns that heterogeneity adds, by the number of lists that a cell holds."""
    sizes = np.arange(n_lists + 1.0)[:, None]
    if name == "darroch":
        return sizes**2 / 2
    return np.maximum(sizes - np.arange(2, n_lists if name == "chao" else 2), 0)


def heterogeneity_names(name: str | None, classes: int, n_lists: int) -> list[str]:
    """The names of the parameters that heterogeneity or the classes add."""
    if name is not None:
        return [f"chao_{m}" for m in range(2, n_lists)] if name == "chao" else [name]
    return [
        f"class_{number}_{part}" for part in ("log_factor", "log_odds") for number in range(2, classes + 1)
    ]


def class_penalty(n_parameters: int, classes: int) -> Float[np.ndarray, " parameter"]:
    """The precision of a normal prior on each parameter: only the classes' log factors have one."""
    return np.isin(np.arange(n_parameters), np.arange(1, classes)) / CLASS_SCALE**2


def class_effects(
    params: Float[Array, " parameter"], classes: int
) -> tuple[Float[Array, " class"], Float[Array, " class"]]:
    """Each latent class's log factor and log share. The first class is the baseline for both."""
    factors, logits = params[1:classes], params[classes : 2 * classes - 1]
    return jnp.append(0.0, factors), jax.nn.log_softmax(jnp.append(0.0, logits))


_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(5)
FRAILTY_LOG_WEIGHTS = np.log(_WEIGHTS / _WEIGHTS.sum())
_SHARPNESS = 12.0


def frailty(dependence: Scalar) -> tuple[Float[Array, " node"], Scalar]:
    """A factor on each person's rates, as five values of its log, and what is left.

    With z standard normal, the log is 3 (1 - exp(-z sqrt(v) / 3)) - v / 3. To second order that has the mean,
    variance and skew of the log of a gamma factor with mean 1 and variance v. No factor can make lists avoid
    one another, so v is the positive part of the `dependence`, and the pair terms share the rest.
    """
    variance = jax.nn.softplus(_SHARPNESS * dependence) / _SHARPNESS
    log_factors = -3 * jnp.expm1(-jnp.sqrt(variance) * _NODES / 3) - variance / 3
    return log_factors, dependence - variance
