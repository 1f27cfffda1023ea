"""The Arnason-Schwarz model (Arnason 1973; Schwarz, Schweigert and Arnason 1993), given each first capture.

An animal survives by its state of departure, moves from a to b with probability

    psi_ab = exp(eta_ab) / sum_c exp(eta_ac),  with eta_aa = 0,

and is seen by its new state.
"""

import jax
import pandas as pd
from jaxtyping import Array, Float

from popest_jax.register.models.base import Coefficients, Logits, Regression
from popest_jax.register.models.cjs import CaptureModel


class Multistate(CaptureModel):
    """Several live states, with coefficients of its own for each move between two."""

    def parameters(self) -> dict[str, Regression | Coefficients]:
        shared, marks = super().parameters(), self.marks
        moves = [[f"{a}->{b}" if a != b else None for b in marks] for a in marks]
        # The formula is read in one state, which drops `state` from it.
        movement = Regression(start=-1.5, outputs=moves, by_state={"state": pd.Categorical(marks[:1])})
        return {"survival": shared["survival"], "movement": movement} | shared if len(marks) > 1 else shared

    def movement(self, logit: Logits) -> Float[Array, "origin destination"]:
        return jax.nn.softmax(logit["movement"][0]) if "movement" in logit else super().movement(logit)

    def probabilities(self, name: str, logit: Logits) -> dict[str, Array]:
        if name != "movement":
            return super().probabilities(name, logit)
        labels = [f"movement/{a}->{b}" for a in self.marks for b in self.marks]
        return dict(zip(labels, self.movement(logit).ravel(), strict=True))
