"""The Cormack-Jolly-Seber model (Cormack 1964, Jolly 1965, Seber 1965), given each first capture.

An animal survives from one occasion to the next with probability phi and, if alive, is seen with probability
p. The latent classes differ in p.
"""

from collections.abc import Mapping

import equinox as eqx
import jax
import jax.numpy as jnp
import pandas as pd
from jaxtyping import Array, ArrayLike, Float

from popest_jax.register.data.histories import MISSED, NOT_SURVEYED
from popest_jax.register.models.base import LOG_ZERO, Coefficients, Logits, Model, Record, Regression

DEAD = -1


class CaptureModel(Model):
    """What the models of capture histories share: alive in one of the states that the marks name, or dead.

    `events["released"]` is the state at first capture. `seen["mark"]` is the state in which the animal was
    seen, else `MISSED`; it is `NOT_SURVEYED` at first capture, too.

    Attributes:
        marks: the live states in the data.
    """

    reads = "capture histories"
    marks: tuple[str, ...] = eqx.field(static=True, kw_only=True, default=("A", "B"))

    @property
    def states(self) -> tuple[str, ...]:
        return (*self.marks, "dead")

    def parameters(self) -> dict[str, Regression | Coefficients]:
        by_state = {"state": pd.Categorical(self.marks, self.marks)}
        return {
            "survival": Regression(start=0.5, by_state=by_state),
            "detection": Regression(
                "emission",
                by_class=True,
                by_state=by_state,
                bears_on=lambda steps: steps.seen["mark"] != NOT_SURVEYED,
            ),
        }

    def movement(self, logit: Logits) -> Float[Array, "origin destination"]:
        """Where a survivor goes."""
        return jnp.eye(len(self.marks))

    def initial(self, logit: Logits, events: Record) -> Mapping[int, ArrayLike]:
        return {state: events["released"] == state for state in range(len(self.marks))}

    def transition(self, logit: Logits, events: Record) -> Mapping[tuple[int, int], ArrayLike]:
        phi, psi, live = logit.probability("survival"), self.movement(logit), range(len(self.marks))
        alive = {(a, b): phi[a] * psi[a, b] for a in live for b in live}
        return alive | {(a, DEAD): 1 - phi[a] for a in live} | {(DEAD, DEAD): 1.0}

    def emission(self, logit: Logits, seen: Record) -> Mapping[int, ArrayLike]:
        mark, logs = seen["mark"], {DEAD: jnp.where(seen["mark"] >= 0, LOG_ZERO, 0.0)}
        for state, detection in enumerate(logit["detection"]):
            cases = [mark == state, mark == MISSED, mark == NOT_SURVEYED]
            logs[state] = jnp.select(
                cases, [*map(jax.nn.log_sigmoid, (detection, -detection)), 0.0], LOG_ZERO
            )
        return logs

    def assumptions(self) -> list[str]:
        return [
            "Animals behave independently, and marks are neither lost nor misread.",
            "Survival is apparent survival: leaving for good cannot be told from death.",
            "Animals with the same covariates, state and class share their probabilities, and occasions "
            "are equally far apart.",
        ]


class CJS(CaptureModel):
    """One live state."""
