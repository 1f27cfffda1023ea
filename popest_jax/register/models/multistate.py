"""The Arnason-Schwarz model (Arnason 1973; Schwarz, Schweigert and Arnason 1993), given each first capture.

An animal survives by its state of departure, moves from a to b with probability

    psi_ab = exp(eta_ab) / sum_c exp(eta_ac),  with eta_aa = 0,

and is seen by its new state. Moves that are fixed take their share first, and the others divide the rest.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jaxtyping import Array, Float

from popest_jax.errors import InputError
from popest_jax.register.data.spec import Spec
from popest_jax.register.models.base import LOG_ZERO, Coefficients, Logits, Regression
from popest_jax.register.models.cjs import CaptureModel


class Multistate(CaptureModel):
    """Several live states, with coefficients of its own for each move between two."""

    def parameters(self) -> dict[str, Regression | Coefficients]:
        shared, marks, fixed = super().parameters(), self.marks, self._fixed_moves()
        moves = [[None if a == b or f"{a}->{b}" in fixed else f"{a}->{b}" for b in marks] for a in marks]
        if not any(map(any, moves)):
            return shared
        # The formula is read in one state, which drops `state` from it.
        movement = Regression(start=-1.5, outputs=moves, by_state={"state": pd.Categorical(marks[:1])})
        return (
            {name: one for name, one in shared.items() if name == "survival"}
            | {"movement": movement}
            | shared
        )

    def movement(self, logit: Logits) -> Float[Array, "origin destination"]:
        given = self._fixed_moves()
        fixed = np.array([[given.get(f"{a}->{b}", np.nan) for b in self.marks] for a in self.marks])
        eta = logit["movement"][0] if "movement" in logit else jnp.zeros(fixed.shape)
        rest = 1 - np.nansum(fixed, axis=1, keepdims=True)
        return np.nan_to_num(fixed) + rest * jax.nn.softmax(jnp.where(np.isnan(fixed), eta, LOG_ZERO))

    def probabilities(self, name: str, logit: Logits) -> dict[str, Array]:
        if name != "movement":
            return super().probabilities(name, logit)
        labels = [f"movement/{a}->{b}" for a in self.marks for b in self.marks]
        return dict(zip(labels, self.movement(logit).ravel(), strict=True))

    def _fixed_moves(self) -> dict[str, float]:
        return {str(one.state): one.value for one in self.spec.fixed_values() if one.name == "movement"}

    def check(self, spec: Spec) -> None:
        super().check(spec)
        moves = [one for one in spec.fixed_values() if one.name == "movement"]
        leaving = pd.Series(
            [one.value for one in moves], [str(one.state).partition("->")[0] for one in moves]
        )
        if any(one.condition for one in moves) or (leaving.groupby(level=0).sum() > 1).any():
            raise InputError(
                'A move is fixed for all animals and occasions, as in "movement/A->B" = 0, and those '
                "from one state add up to 1 at most."
            )
