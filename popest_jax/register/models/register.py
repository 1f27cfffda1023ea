"""Who is present, abroad or dead, seen through registers and recorded events.

After Brown, Matechou, Santos and Mussino (arXiv:2603.24643). Each year a person survives with probability s.
Someone present leaves with probability e, and then de-registers with probability d; someone abroad returns
with probability r. A listed person who is abroad or dead is struck off with probability k, or j in the year
of leaving. A present person's pattern y of registers has the probability

    P(y) = exp(sum_k y_k eta_k + sum_{j<k} y_j y_k gamma_jk) / Z,

where eta depends on the covariates and the latent class. A listed person abroad is on each false-positive
register independently, and on no other.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from popest_jax.errors import InputError
from popest_jax.register.data import events as kinds
from popest_jax.register.data.panel import register_mask
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import StepMask, Steps
from popest_jax.register.models.base import LOG_ZERO, Coefficients, Logits, Model, Record, Regression
from popest_jax.register.models.patterns import PatternLogit, holds

PRESENT, ABROAD, DEAD = 0, 1, -1
_WAS_LISTED = (kinds.LISTED, kinds.EMIGRATED, kinds.DIED, kinds.STRUCK_OFF)
_NEEDS = {
    "survival": "a death column under [events]",
    "deregistration": "an emigration column under [events]",
    "struck_off": "a struck_off column under [events]",
    "initially_absent": 'first_year = "stock"',
    "false_positives": "registers named in false_positives",
    "false_positives_after_death": "a death column under [events], and registers named in false_positives",
}


def _in(*wanted: int, after_arrival: bool = True) -> Callable[[Steps], StepMask]:
    """The steps of these kinds. Nobody is abroad in the year of arriving, so some moves cannot follow it."""

    def bears_on(steps: Steps) -> StepMask:
        kind = steps.events["kind"]
        return kinds.among(kind, *wanted) & (after_arrival or np.roll(kind, 1) != kinds.ARRIVED)

    return bears_on


class RegisterModel(Model):
    """The model of overcoverage.

    `events["kind"]` is what was recorded in a year, as a constant of `register.events`. `seen["pattern"]` has
    a bit for each register, and `seen["scored"]` says whether the registers count in that year.

    Attributes:
        removes_at_once: the data have removals in the year after a sure sign of life.
    """

    name: ClassVar[str] = "register"
    reads = "person-years"
    removes_at_once: bool = eqx.field(static=True, kw_only=True, default=False)

    @property
    def states(self) -> tuple[str, ...]:
        return ("present", "abroad", "dead")

    def parameters(self) -> dict[str, Regression | Coefficients]:
        spec, events, found = self.spec, self.spec.events, {}
        followed = (*_WAS_LISTED, kinds.RETURNED, kinds.UNLISTED)
        if "death" in events:
            found["survival"] = Regression(start=3.0, bears_on=_in(*followed))
        found["emigration"] = Regression(start=-2.5, bears_on=_in(*_WAS_LISTED))
        found["reimmigration"] = Regression(
            start=-2.0, bears_on=_in(*followed, after_arrival=False), optional=True
        )
        if "emigration" in events:
            found["deregistration"] = Regression(bears_on=_in(*_WAS_LISTED))
        if "struck_off" in events:
            removable = _in(*_WAS_LISTED, after_arrival=self.removes_at_once)
            found["struck_off"] = Regression(start=-1.5, bears_on=removable, optional=True)
        if spec.first_year == "stock":
            found["initially_absent"] = Regression(start=-2.0, bears_on=_in(kinds.STOCK), optional=True)
        by_class, scored = spec.class_registers or True, lambda steps: steps.seen["scored"]
        found["registers"] = Regression(
            "emission", -0.5, outputs=spec.registers, by_class=by_class, bears_on=scored, hidden=False
        )
        absent = partial(Regression, "emission", -2.0, outputs=spec.false_positives, shared_slopes=True)
        if spec.false_positives:
            found["false_positives"] = absent(bears_on=_in(kinds.LISTED, kinds.STOCK))
            if "false_positives_after_death" in spec.formulas and "death" in events:
                found["false_positives_after_death"] = absent(bears_on=_in(kinds.LISTED))
        if self.removes_at_once:
            found["struck_off_at_once"] = Coefficients("struck_off/in the year of leaving")
        if pairs := set(spec.pair_positions()):
            names = list(enumerate(spec.registers))
            found["pairs"] = Coefficients(
                [[f"registers/{x}:{y}" if (a, b) in pairs else None for b, y in names] for a, x in names]
            )
        return found

    def initial(self, logit: Logits, events: Record) -> Mapping[int, ArrayLike]:
        arrived, stock, gone, died = (
            events["kind"] == kind for kind in (kinds.ARRIVED, kinds.STOCK, kinds.GONE, kinds.DEAD_ON_ARRIVAL)
        )
        absent = logit.probability("initially_absent")
        return {PRESENT: arrived + stock * (1 - absent), ABROAD: gone + stock * absent, DEAD: died}

    def transition(self, logit: Logits, events: Record) -> Mapping[tuple[int, int], ArrayLike]:
        listed, emigrated, died, removed, returned, unlisted, lost = (
            events["kind"] == kind for kind in (*_WAS_LISTED, kinds.RETURNED, kinds.UNLISTED, kinds.LOST)
        )
        s = logit.probability("survival", otherwise=1.0)
        e, d, r, k = map(logit.probability, ("emigration", "deregistration", "reimmigration", "struck_off"))
        j = jax.nn.sigmoid(logit["struck_off"] + logit["struck_off_at_once"]) if self.removes_at_once else 0.0
        # The chance of the year's record, for someone who stays away or is dead.
        record = listed * (1 - k) + removed * k + (unlisted | lost)
        return {
            (PRESENT, PRESENT): s * (1 - e) * listed,
            (PRESENT, ABROAD): s * e * (d * emigrated + (1 - d) * ((1 - j) * listed + j * removed)),
            (PRESENT, DEAD): (1 - s) * died,
            (ABROAD, PRESENT): s * r * (listed | returned),
            # In data that record no returns, staying unlisted is no evidence of staying away.
            (ABROAD, ABROAD): s * (1 - r * ~lost) * record,
            (ABROAD, DEAD): (1 - s) * record,
            (DEAD, DEAD): record,
        }

    def emission(self, logit: Logits, seen: Record) -> Mapping[int, ArrayLike]:
        patterns, spec = self.patterns(logit), self.spec
        present = patterns.log_weight(seen["pattern"]) - logit["log Z"]
        if spec.register_years:
            some = tuple(map(spec.registers.index, spec.register_years))
            present += patterns.summed_over(seen["pattern"], seen["running"], some)
        logs = {
            PRESENT: present,
            ABROAD: self._absent(logit, "false_positives", seen),
            DEAD: self._absent(logit, "false_positives_after_death", seen),
        }
        return {state: jnp.where(seen["scored"], value, 0.0) for state, value in logs.items()}

    def _absent(self, logit: Logits, name: str, seen: Record) -> Array:
        if name not in logit:
            return jnp.where(seen["pattern"] == 0, 0.0, LOG_ZERO)
        spec = self.spec
        places = np.array([spec.registers.index(register) for register in spec.false_positives])
        logs = jax.nn.log_sigmoid(
            jnp.where(holds(seen["pattern"], len(spec.registers))[places], 1, -1) * logit[name]
        )
        if spec.register_years:
            logs *= holds(seen["running"], len(spec.registers))[places]
        return jnp.where(seen["pattern"] & ~register_mask(spec, spec.false_positives), LOG_ZERO, logs.sum())

    def patterns(self, logit: Logits) -> PatternLogit:
        """The distribution of a present person's registers."""
        main, paired = logit.common["registers"], sorted(set(np.ravel(self.spec.pair_positions()).tolist()))
        pairs = logit["pairs"] if paired else jnp.zeros((len(main), len(main)))
        return PatternLogit(main, logit.shifts["registers"], pairs, tuple(paired))

    def normalisers(self, logit: Logits) -> dict[str, Array]:
        return {"log Z": self.patterns(logit).log_normaliser()}

    def on_each_register(self, logit: Logits) -> Mapping[int, Float[Array, "#class register"]]:
        """The chance that a listed person is on each register, in each state."""
        spec, found = self.spec, {PRESENT: self.patterns(logit).on_each_register()}
        places = np.equal.outer(np.array(spec.false_positives, str), np.array(spec.registers))
        for state, name in ((ABROAD, "false_positives"), (DEAD, "false_positives_after_death")):
            if name in logit:
                found[state] = (logit.probability(name)[:, None] * places).sum(axis=0, keepdims=True)
        return found

    def probabilities(self, name: str, logit: Logits) -> dict[str, Array]:
        if name != "registers":
            return super().probabilities(name, logit)
        labels = [
            f"{name}/{register}{end}" for register in self.spec.registers for end in self.class_suffixes()
        ]
        return dict(zip(labels, self.patterns(logit).on_each_register().T.ravel(), strict=True))

    def check(self, spec: Spec) -> None:
        for name in spec.formulas.keys() & (_NEEDS.keys() - self.regressions().keys()):
            raise InputError(f"The formula for {name} needs {_NEEDS[name]}. Add that, or remove it.")

    def assumptions(self) -> list[str]:
        spec = self.spec
        absent = f"only on {', '.join(spec.false_positives)}" if spec.false_positives else "on no register"
        return [
            "Records are linked to the right person, and people behave independently.",
            f"A person who is abroad appears {absent}.",
            "Given the covariates and the class, a present person's registers are independent from year to "
            "year. People who are present but stay off every register for years would be taken for absent.",
            "People who leave without saying so return at the same rate as those who de-register.",
            "Every death in the country is recorded." if "death" in spec.events else "Nobody dies.",
        ]
