"""Who is present, abroad or dead, seen through registers and recorded events.

After Brown, Matechou, Santos and Mussino (arXiv:2603.24643). Each year a person survives with probability s.
Someone present leaves with probability e, and then de-registers with probability d; someone abroad returns
with probability r. A listed person who is abroad or dead is struck off with probability k, or j in the year
of leaving. A present person's pattern y of registers has the probability

    P(y) = exp(sum_k y_k eta_k + sum_{j<k} y_j y_k gamma_jk) / Z,

where eta depends on the covariates, on last year's registers if the formula says so, and on the person: by a
latent class, and by a lasting level of activity z, as eta_k + lambda_k z. The formula for `spread` is the log
of a factor on what class and level add, and that for `silence` adds to the log odds of being on no register.
A listed person abroad is on each false-positive register independently, and on no other. People who are never
linked are on no register wherever they are.

Where a formula depends on the years abroad, "abroad" is one state for each year. With a formula for
`returning`, which adds to eta in the year of a return, recorded or not, that year is a state of its own.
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
from popest_jax.register.data.panel import FOUND, NOT_FOUND, YEARS_ABROAD, register_mask
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import StepMask, Steps
from popest_jax.register.models.base import (
    LOG_ZERO,
    Coefficients,
    Logits,
    Model,
    Record,
    Regression,
    dot,
    log,
)
from popest_jax.register.models.patterns import PatternLogit, holds

PRESENT, ABROAD, JUST_RETURNED, DEAD = 0, 1, -2, -1
# The values of z, close enough together to stand for a continuous distribution.
LEVELS = np.linspace(-2.7, 2.7, 7)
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


def shape_terms(z: Float[np.ndarray, " level"]) -> Float[np.ndarray, "2 level"]:
    """Two Hermite polynomials, by which a flexible distribution of z departs from the normal."""
    return np.stack([(z**3 - 3 * z) / 6, (z**4 - 6 * z**2 + 3) / 24])


def _with_silence(log_total: Array, logit: Logits) -> Array:
    """A sum over patterns, once the empty one weighs exp(silence) in place of 1."""
    if "silence" not in logit:
        return log_total
    return log_total + log(jnp.exp(logit["silence"] - log_total) - jnp.expm1(-log_total))


class RegisterModel(Model):
    """The model of overcoverage.

    `events["kind"]` is what was recorded in a year, as a constant of `register.events`. `seen["pattern"]` has
    a bit for each register, and `seen["scored"]` says whether the registers count in that year.

    Attributes:
        removes_at_once: the data have removals in the year after a sure sign of life.
        longest_absence: the number of states abroad. The last stands for all longer absences too.
    """

    name: ClassVar[str] = "register"
    reads = "person-years"
    removes_at_once: bool = eqx.field(static=True, kw_only=True, default=False)
    longest_absence: int = eqx.field(static=True, kw_only=True, default=1)

    @property
    def states(self) -> tuple[str, ...]:
        just_returned = ["present"] * ("returning" in self.spec.formulas)
        return ("present", *["abroad"] * self.longest_absence, *just_returned, "dead")

    @property
    def levels(self) -> Float[np.ndarray, " level"]:
        """The values that a person's lasting level of activity can take."""
        return np.zeros(1) if self.spec.heterogeneity in (None, "none") else LEVELS

    @property
    def classes(self) -> tuple[str, ...]:
        linked = (name for name in super().classes for _ in self.levels)
        return (*linked, *["never linked"] * bool(self.spec.never_linked))

    def parameters(self) -> dict[str, Regression | Coefficients]:
        spec, events, found = self.spec, self.spec.events, {}
        followed = (*_WAS_LISTED, kinds.RETURNED, kinds.UNLISTED)
        abroad = {YEARS_ABROAD: np.arange(1.0, self.longest_absence + 1)}
        if "death" in events:
            found["survival"] = Regression(start=3.0, bears_on=_in(*followed))
        found["emigration"] = Regression(start=-2.5, bears_on=_in(*_WAS_LISTED))
        found["reimmigration"] = Regression(
            start=-2.0, bears_on=_in(*followed, after_arrival=False), by_state=abroad, optional=True
        )
        if "emigration" in events:
            found["deregistration"] = Regression(bears_on=_in(*_WAS_LISTED))
        if "struck_off" in events:
            removable = _in(*_WAS_LISTED, after_arrival=self.removes_at_once)
            found["struck_off"] = Regression(start=-1.5, bears_on=removable, by_state=abroad, optional=True)
        if spec.first_year == "stock":
            found["initially_absent"] = Regression(start=-2.0, bears_on=_in(kinds.STOCK), optional=True)
        by_class, scored = spec.class_registers or True, lambda steps: steps.seen["scored"]
        found["registers"] = Regression(
            "emission", -0.5, outputs=spec.registers, by_class=by_class, bears_on=scored, hidden=False
        )
        for name, outputs in (("spread", spec.registers), ("returning", spec.registers), ("silence", "")):
            if name in spec.formulas:
                found[name] = Regression(
                    "emission", outputs=outputs, bears_on=scored, shown_with="registers", hidden=False
                )
        absent = partial(Regression, "emission", -2.0, outputs=spec.false_positives, shared_slopes=True)
        if spec.false_positives:
            found["false_positives"] = absent(bears_on=_in(kinds.LISTED, kinds.STOCK), by_state=abroad)
            if "false_positives_after_death" in spec.formulas and "death" in events:
                found["false_positives_after_death"] = absent(bears_on=_in(kinds.LISTED))
        if self.removes_at_once:
            found["struck_off_at_once"] = Coefficients("struck_off/in the year of leaving")
        if pairs := set(spec.pair_positions()):
            names = list(enumerate(spec.registers))
            found["pairs"] = Coefficients(
                [[f"registers/{x}:{y}" if (a, b) in pairs else None for b, y in names] for a, x in names]
            )
        if len(self.levels) > 1:
            found["lambda"] = Coefficients([f"heterogeneity/{name}" for name in spec.registers], 0.5)
        if spec.heterogeneity == "flexible":
            found["shape"] = Coefficients(["heterogeneity/(skew)", "heterogeneity/(tails)"])
        if spec.never_linked is True:
            found["never_linked"] = Coefficients("never_linked", -4.5)
        return found

    def log_shares(self, logit: Logits) -> Float[Array, " class"]:
        z = self.levels
        shape = dot(logit["shape"], shape_terms(z)) if "shape" in logit else 0.0
        linked = (super().log_shares(logit)[:, None] + jax.nn.log_softmax(shape - z**2 / 2)).ravel()
        if not self.spec.never_linked:
            return linked
        share = logit.probability("never_linked", otherwise=self.spec.never_linked)
        return jnp.append(linked + jnp.log1p(-share), jnp.log(share))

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
        e, d = logit.probability("emigration"), logit.probability("deregistration")
        last = self.longest_absence
        r, k = (jnp.broadcast_to(logit.probability(name), last) for name in ("reimmigration", "struck_off"))
        j = (
            jax.nn.sigmoid(logit["struck_off"][0] + logit["struck_off_at_once"])
            if self.removes_at_once
            else 0.0
        )
        # The chance of the year's record, for someone who stays away or is dead.
        record = listed * (1 - k) + removed * k + (unlisted | lost)
        moves = {
            (PRESENT, PRESENT): s * (1 - e) * listed,
            (PRESENT, ABROAD): s * e * (d * emigrated + (1 - d) * ((1 - j) * listed + j * removed)),
            (PRESENT, DEAD): (1 - s) * died,
            (DEAD, DEAD): record[-1],
        }
        back = JUST_RETURNED if "returning" in self.spec.formulas else PRESENT
        moves |= {(back, after): moves[PRESENT, after] for after in (PRESENT, ABROAD, DEAD)}
        for year, abroad in enumerate(range(ABROAD, last + 1)):
            moves[abroad, back] = s * r[year] * (listed | returned)
            # In data that record no returns, staying unlisted is no evidence of staying away.
            moves[abroad, min(abroad + 1, last)] = s * (1 - r[year] * ~lost) * record[year]
            moves[abroad, DEAD] = (1 - s) * record[year]
        return moves

    def emission(self, logit: Logits, seen: Record) -> Mapping[int, ArrayLike]:
        spec, present = self.spec, self._present_logits(logit)
        logs = {state: self._present(own, seen) - logit[f"log Z {state}"] for state, own in present.items()}
        abroad = jnp.broadcast_to(self._absent(logit, "false_positives", seen), self.longest_absence)
        logs |= dict(enumerate(abroad, start=ABROAD))
        logs[DEAD] = self._absent(logit, "false_positives_after_death", seen)
        for state, value in logs.items():
            if spec.never_linked:
                linked = jnp.broadcast_to(value, len(self.classes) - 1)
                value = jnp.append(linked, jnp.where(seen["pattern"] == 0, 0.0, LOG_ZERO))
            value = jnp.where(seen["scored"], value, 0.0)
            if spec.known_presence:
                ruled_out = seen["known"] == (NOT_FOUND if state in present else FOUND)
                value = jnp.where(ruled_out, LOG_ZERO, value)
            logs[state] = value
        return logs

    def _present_logits(self, logit: Logits) -> dict[int, Logits]:
        if "returning" not in logit:
            return {PRESENT: logit}
        return {PRESENT: logit, JUST_RETURNED: logit.shifted("registers", logit["returning"])}

    def _present(self, logit: Logits, seen: Record) -> Float[Array, " class"]:
        """The log of the pattern's weight."""
        patterns, spec = self.patterns(logit), self.spec
        weight = patterns.log_weight(seen["pattern"])
        if spec.register_years:
            some = tuple(map(spec.registers.index, spec.register_years))
            weight += patterns.summed_over(seen["pattern"], seen["running"], some)
        if "silence" not in logit:
            return weight
        silent = _with_silence(weight, logit) if spec.register_years else logit["silence"]
        return jnp.where(seen["pattern"] == 0, silent, weight)

    def _absent(self, logit: Logits, name: str, seen: Record) -> Array:
        if name not in logit:
            return jnp.where(seen["pattern"] == 0, 0.0, LOG_ZERO)
        spec, count = self.spec, len(self.spec.registers)
        places = np.array([spec.registers.index(register) for register in spec.false_positives])
        logs = jax.nn.log_sigmoid(jnp.where(holds(seen["pattern"], count)[places], 1, -1) * logit[name])
        if spec.register_years:
            logs *= holds(seen["running"], count)[places]
        return jnp.where(
            seen["pattern"] & ~register_mask(spec, spec.false_positives), LOG_ZERO, logs.sum(axis=-1)
        )

    def patterns(self, logit: Logits) -> PatternLogit:
        """The distribution of a linked, present person's registers."""
        main, shifts = logit.common["registers"], logit.shifts["registers"]
        if "lambda" in logit:
            shifts = (shifts[:, None] + self.levels[:, None] * logit["lambda"]).reshape(-1, len(main))
        spread = jnp.exp(logit["spread"]) if "spread" in logit else 1.0
        paired = sorted(set(np.ravel(self.spec.pair_positions()).tolist()))
        return PatternLogit(
            main,
            shifts,
            logit["pairs"] if paired else jnp.zeros((len(main),) * 2),
            tuple(paired),
            spread,
        )

    def normalisers(self, logit: Logits) -> dict[str, Array]:
        return {
            f"log Z {state}": _with_silence(self.patterns(own).log_normaliser(), own)
            for state, own in self._present_logits(logit).items()
        }

    def on_each_register(self, logit: Logits) -> Mapping[int, Float[Array, "class register"]]:
        """The chance that a listed person is on each register, in each state."""
        spec, found = self.spec, {}
        for state, own in self._present_logits(logit).items():
            patterns = self.patterns(own)
            whole = patterns.log_normaliser()
            found[state] = patterns.on_each_register() * jnp.exp(whole - _with_silence(whole, own))[:, None]
        places = np.equal.outer(np.array(spec.false_positives, str), np.array(spec.registers)).astype(float)
        if "false_positives" in logit:
            found |= dict(enumerate(dot(logit.probability("false_positives"), places), start=ABROAD))
        if "false_positives_after_death" in logit:
            found[DEAD] = dot(logit.probability("false_positives_after_death"), places)
        linked = np.array(self.classes)[:, None] != "never linked"
        return {
            state: linked * jnp.resize(one, (len(linked), len(spec.registers)))
            for state, one in found.items()
        }

    def probabilities(self, name: str, logit: Logits) -> dict[str, Array]:
        if name != "registers":
            return super().probabilities(name, logit)
        shape = (self.spec.class_count, len(self.levels))
        shares = jax.nn.softmax(self.log_shares(logit)[: np.prod(shape)].reshape(shape))
        chances = self.on_each_register(logit)[PRESENT][: np.prod(shape)].reshape(*shape, -1)
        labels = [
            f"{name}/{register}{end}" for register in self.spec.registers for end in self.class_suffixes()
        ]
        return dict(zip(labels, (shares[..., None] * chances).sum(axis=1).T.ravel(), strict=True))

    def shares(self, logit: Logits) -> dict[str, Array]:
        unlinked = {"never_linked": logit.probability("never_linked")} if "never_linked" in logit else {}
        return super().shares(logit) | unlinked

    def check(self, spec: Spec) -> None:
        for name in spec.formulas.keys() & (_NEEDS.keys() - self.regressions().keys()):
            raise InputError(f"The formula for {name} needs {_NEEDS[name]}. Add that, or remove it.")

    def assumptions(self) -> list[str]:
        spec = self.spec
        absent = f"only on {', '.join(spec.false_positives)}" if spec.false_positives else "on no register"
        linked = (
            "A share of people may never be linked. The others' records" if spec.never_linked else "Records"
        )
        return [
            f"{linked} are linked to the right person, and people behave independently.",
            f"A person who is abroad appears {absent}.",
            "A present person's registers depend on each other and on the past only as the model says. A "
            "long quiet spell that it does not describe is taken for absence.",
            "People who leave without saying so return at the same rate as those who de-register.",
            "Every death in the country is recorded." if "death" in spec.events else "Nobody dies.",
        ]
