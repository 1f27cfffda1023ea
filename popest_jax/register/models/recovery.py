"""Live and dead encounters (Burnham 1993; Barker, White and McDougall 2005), in one state or several.

An animal that dies in an interval is found and reported with probability r, by the state that it was in:

    P(recovered) = (1 - S) r,   P(dead and not recovered) = (1 - S) (1 - r).

If the spec has a formula for `fidelity`, a survivor stays in the study area with probability F, and otherwise
leaves for good. It is then never seen alive, but may still be recovered, so that S is true survival.
"""

from collections.abc import Mapping

import jax
from jaxtyping import ArrayLike

from popest_jax.register.data.captures.histories import Notation
from popest_jax.register.models.base import Coefficients, Logits, Record, Regression
from popest_jax.register.models.cjs import DEAD
from popest_jax.register.models.multistate import Multistate


class Recovery(Multistate):
    """Histories of pairs: seen alive on an occasion, and found dead before the next."""

    notation = Notation(live_dead=True)

    @property
    def can_leave(self) -> bool:
        return "fidelity" in self.spec.formulas

    @property
    def states(self) -> tuple[str, ...]:
        return (*self.marks, *["emigrated"] * (len(self.marks) * self.can_leave), "dead")

    def parameters(self) -> dict[str, Regression | Coefficients]:
        found = super().parameters() | self.by_state("recovery", lambda steps: ~steps.first, start=-1.5)
        return found | (
            self.by_state("fidelity", lambda steps: ~steps.first, start=2.0) if self.can_leave else {}
        )

    def transition(self, logit: Logits, events: Record) -> Mapping[tuple[int, int], ArrayLike]:
        live, found = len(self.marks), events["recovered"]
        s, psi = self.survival(logit, events), self.movement(logit)
        r = jax.nn.sigmoid(self.logits("recovery", logit, events))
        f = jax.nn.sigmoid(self.logits("fidelity", logit, events)) ** events["interval"]
        moves: dict[tuple[int, int], ArrayLike] = {(DEAD, DEAD): ~found}
        for a in range(live):
            lives, dies = s[a] * ~found, (1 - s[a]) * (r[a] * found + (1 - r[a]) * ~found)
            stays = f[a] if self.can_leave else 1.0
            moves |= {(a, b): lives * stays * psi[a, b] for b in range(live)} | {(a, DEAD): dies}
            if self.can_leave:
                moves |= {
                    (a, live + a): lives * (1 - stays),
                    (live + a, live + a): lives,
                    (live + a, DEAD): dies,
                }
        return moves

    def assumptions(self) -> list[str]:
        independent, _, alike = super().assumptions()
        where = "wherever they die" if self.can_leave else "and none leaves the study area for good"
        return [independent, f"Dead animals are reported in the interval of their death, {where}.", alike]
