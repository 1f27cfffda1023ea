"""The log-linear model (Fienberg, Biometrika, 1972).

log mu_S = level + the sum of alpha_j over the lists in S + the sum of the terms within S
"""

from jaxtyping import Array, Float

from popest_jax.multilist.models.base import Effects, Model, On


class LogLinearModel(Model):
    """`--model loglinear`."""

    name, label, is_linear = "loglinear", "log-linear", True

    def log_means(self, on: On, effects: Effects) -> Float[Array, " pattern"]:
        return effects.lists @ on.T + effects.terms_within(on)
