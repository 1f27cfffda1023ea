"""Latent classes, each with its own probability on each list (Manrique-Vallier, Biometrics, 2016; LCMCR).

    P(pattern) = the sum over classes k of w_k  prod_j p_kj^on_j (1 - p_kj)^(1 - on_j)
    p_kj ~ Uniform(0, 1)
    w_k = V_k (1 - V_1) ... (1 - V_k-1),  V_k ~ Beta(1, alpha),  alpha ~ Gamma(1/4, 1/4)
    the prior of N is 1 / N, up to 21 times the number seen

Each uniform prior counts as one more person on its list in every class. With many lists that outweighs the
data, and N is far too low. So beyond eight lists, logit p_kj is logistic about a centre c_k in place of zero,
with c_k ~ N(c, 0.7^2) and c ~ N(0, 3^2).

Classes that the data do not need are left empty. It goes only through the patterns that people have.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

MAX_LATENT_CLASSES = 20
MOST_UNSEEN_PER_SEEN = 20.0

MOST_LISTS_WITHOUT_CENTRES = 8

_SHAPE = _RATE = 0.25
_CLASS_SCALE, _COMMON_SCALE = 0.7, 3.0


class Classes(NamedTuple):
    """`log_breaks` are the logs of -log(1 - V_k), and `logits` those of p_kj. `centres` may be empty."""

    log_breaks: Float[Array, " break"]
    logits: Float[Array, "class list"]
    centres: Float[Array, " centre"]

    @property
    def log_weights(self) -> Float[Array, " class"]:
        breaks = jnp.exp(self.log_breaks)
        before = jnp.tri(len(breaks) + 1, len(breaks), -1) @ breaks
        return jnp.append(jnp.log(-jnp.expm1(-breaks)), 0.0) - before

    def log_shares(self, on: Float[ArrayLike, "pattern list"]) -> Float[Array, " pattern"]:
        """The log probability of each pattern among those seen. For the empty one, the log odds of it."""
        missed = self.log_weights - jax.nn.softplus(self.logits).sum(axis=1)
        log_seen = jnp.log1p(-jnp.exp(missed).sum())
        return jax.nn.logsumexp(on @ self.logits.T + missed, axis=1) - log_seen

    def log_prior(self, log_odds_unseen: Float[Array, ""]) -> Float[Array, ""]:
        """With alpha and c integrated out. The limit on N is a slope, as a sampler cannot follow a wall."""
        logits, centres = self.logits - (self.centres[:, None] if self.centres.size else 0), self.centres
        common = centres.sum() ** 2 / (len(centres) + (_CLASS_SCALE / _COMMON_SCALE) ** 2)
        probabilities = jnp.sum(logits - 2 * jax.nn.softplus(logits))
        probabilities -= (centres @ centres - common) / (2 * _CLASS_SCALE**2)
        total = _RATE + jnp.exp(self.log_breaks).sum()
        weights = self.log_breaks.sum() - (_SHAPE + len(self.log_breaks)) * jnp.log(total)
        limit = jax.nn.softplus(10 * (log_odds_unseen - jnp.log(MOST_UNSEEN_PER_SEEN)))
        return probabilities + weights - limit
