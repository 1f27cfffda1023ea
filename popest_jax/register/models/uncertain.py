"""States that are not always identified (Pradel 2005; Kendall 2009), given each first capture.

An animal in state s is seen with probability p_s, and its state is then identified with probability delta_s:

    P(s | s) = p_s delta_s,   P(U | s) = p_s (1 - delta_s).

A state that is recorded is never wrong. An animal whose first capture is U starts in s with probability pi_s.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike

from popest_jax.register.data.captures.histories import UNIDENTIFIED, Notation, is_caught
from popest_jax.register.models.base import Coefficients, Logits, Record, Regression
from popest_jax.register.models.multistate import Multistate


class Uncertain(Multistate):
    """Several live states, and the mark U for a capture whose state is unknown."""

    notation = Notation(unidentified=True)

    def parameters(self) -> dict[str, Regression | Coefficients]:
        delta = self.by_state(
            "identification", lambda steps: is_caught(steps.seen["mark"]), of="emission", start=1.0
        )
        pi = Regression(
            outputs=[None, *self.marks[1:]],
            bears_on=lambda steps: (steps.events["released"] == UNIDENTIFIED) & (len(self.marks) > 1),
            optional=True,
        )
        return super().parameters() | delta | {"first_state": pi}

    def first_state(self, logit: Logits) -> Array:
        return jax.nn.softmax(logit["first_state"] if "first_state" in logit else jnp.zeros(len(self.marks)))

    def initial(self, logit: Logits, events: Record) -> Mapping[int, ArrayLike]:
        unknown = (events["released"] == UNIDENTIFIED) * self.first_state(logit)
        return {state: known + unknown[state] for state, known in super().initial(logit, events).items()}

    def emission(self, logit: Logits, seen: Record) -> Mapping[int, ArrayLike]:
        mark, logs = seen["mark"], dict(super().emission(logit, seen))
        for state, delta in enumerate(self.logits("identification", logit, seen)):
            caught = super().emission(logit, {**seen, "mark": jnp.asarray(state)})[state]
            logs[state] = jnp.select(
                [mark == state, mark == UNIDENTIFIED],
                [caught + jax.nn.log_sigmoid(delta), caught + jax.nn.log_sigmoid(-delta)],
                logs[state],
            )
        return logs

    def probabilities(self, name: str, logit: Logits) -> dict[str, Array]:
        if name != "first_state":
            return super().probabilities(name, logit)
        return {
            f"{name}/{mark}": share for mark, share in zip(self.marks, self.first_state(logit), strict=True)
        }

    def assumptions(self) -> list[str]:
        return [*super().assumptions(), "A state may go unidentified, but is never recorded wrongly."]
