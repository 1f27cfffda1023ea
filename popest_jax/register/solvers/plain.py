"""The plain path: the forward recursion over every step of every person, under automatic differentiation."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from popest_jax.register.models.base import Model, Params, log
from popest_jax.register.solvers.tables import Design, Records, log_emissions, move_matrix, predictors


class Sequences(NamedTuple):
    """Every step's records, and the steps of each person in order, as far as they are `followed`."""

    weights: Float[ArrayLike, " person"]
    steps: Int[ArrayLike, "person time"]
    followed: Bool[ArrayLike, "person time"]
    events: Records
    seen: Records
    design: Design

    def log_likelihood(self, model: Model, params: Params, weights: ArrayLike | None) -> Float[Array, ""]:
        moving, observed = (predictors(model, params, self.design, of) for of in ("transition", "emission"))
        transitions = moving.at(partial(move_matrix, model), self.events)
        emissions = jnp.exp(observed.at(partial(log_emissions, model), self.seen))

        def forward(alpha: Float[Array, "state class"], inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            step, followed = inputs
            after = (alpha[:, None] * transitions[step]).sum(axis=0) * emissions[step]
            after = jnp.where(followed, after, alpha)
            scale = after.sum(axis=0)
            return after / jnp.where(scale > 0, scale, 1.0), log(scale)

        def person(steps: Array, followed: Array) -> Array:
            start = jnp.zeros_like(emissions[0]).at[0].set(1.0)
            by_class = jax.lax.scan(forward, start, (steps, followed))[1].sum(axis=0)
            return jax.nn.logsumexp(model.log_shares(moving.constant) + by_class)

        each = jax.vmap(person)(jnp.asarray(self.steps), jnp.asarray(self.followed))
        return jnp.sum(each * (self.weights if weights is None else weights))
