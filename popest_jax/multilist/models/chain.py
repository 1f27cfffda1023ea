"""The chain: people join lists one at a time (Schaller, Titman and McCrea, arXiv:2605.21283).

    log q(S -> S + j) = alpha_j + the sum of the terms that joining j completes
    mu_S = N exp(Q)[empty, S]

`structure` says which steps are allowed, and when.
"""

from jaxtyping import Array, Float

from popest_jax.multilist.models.base import Effects, On, RateModel


class MarkovChain(RateModel):
    """`--model ctmc`."""

    name, label = "ctmc", "chain"

    def log_rates(self, on: On, effects: Effects) -> Float[Array, "pattern list"]:
        return effects.lists + effects.terms_on_rates(on)
