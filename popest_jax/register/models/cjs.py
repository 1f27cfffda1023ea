"""The Cormack-Jolly-Seber model (Cormack 1964, Jolly 1965, Seber 1965), given each first capture.

An animal survives an interval of length d with probability phi^d and, if alive, is seen with probability p.
The latent classes differ in p.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax.nn import log_sigmoid
from jaxtyping import Array, ArrayLike, Float

from popest_jax.errors import InputError, unknown
from popest_jax.formulas.parsing import Values
from popest_jax.register.data.captures.histories import MISSED, NOT_SURVEYED, Notation
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import StepMask, Steps
from popest_jax.register.models.base import LOG_ZERO, Coefficients, Logits, Model, Record, Regression

DEAD = -1


class CaptureModel(Model):
    """What the models of capture histories share: alive in one of the states that the marks name, or dead.

    `events["released"]` is the state at first capture, `events["interval"]` the time since the occasion
    before, and `events["recovered"]` whether the animal was found dead in it. `seen["mark"]` is the state in
    which the animal was seen, else `MISSED`; it is `NOT_SURVEYED` at first capture, too.

    Attributes:
        notation: how the histories are written.
        marks: the live states in the data.
    """

    reads = "capture histories"
    notation: ClassVar[Notation] = Notation()
    marks: tuple[str, ...] = eqx.field(static=True, kw_only=True, default=("A", "B"))

    @property
    def states(self) -> tuple[str, ...]:
        return (*self.marks, "dead")

    def parameters(self) -> dict[str, Regression | Coefficients]:
        return {
            **self.by_state("survival", lambda steps: ~steps.first, start=0.5),
            **self.by_state(
                "detection", lambda steps: steps.seen["mark"] != NOT_SURVEYED, of="emission", by_class=True
            ),
        }

    def survival(self, logit: Logits, events: Record) -> Float[Array, " state"]:
        """The probability of living through the interval."""
        return jnp.exp(events["interval"] * log_sigmoid(self.logits("survival", logit, events)))

    def movement(self, logit: Logits) -> Float[Array, "origin destination"]:
        """Where a survivor goes."""
        return jnp.eye(len(self.marks))

    def initial(self, logit: Logits, events: Record) -> Mapping[int, ArrayLike]:
        return {state: events["released"] == state for state in range(len(self.marks))}

    def transition(self, logit: Logits, events: Record) -> Mapping[tuple[int, int], ArrayLike]:
        phi, psi, live = self.survival(logit, events), self.movement(logit), range(len(self.marks))
        alive = {(a, b): phi[a] * psi[a, b] for a in live for b in live}
        return alive | {(a, DEAD): 1 - phi[a] for a in live} | {(DEAD, DEAD): 1.0}

    def emission(self, logit: Logits, seen: Record) -> Mapping[int, ArrayLike]:
        mark, logs = seen["mark"], {}
        for state, p in enumerate(self.logits("detection", logit, seen)):
            cases = [mark == state, mark == MISSED, mark == NOT_SURVEYED]
            logs[state] = jnp.select(cases, [log_sigmoid(p), log_sigmoid(-p), 0.0], LOG_ZERO)
        unseen = jnp.where((mark == MISSED) | (mark == NOT_SURVEYED), 0.0, LOG_ZERO)
        return logs | dict.fromkeys([*range(len(self.marks), len(self.states) - 1), DEAD], unseen)

    def assumptions(self) -> list[str]:
        return [
            "Animals behave independently, and marks are neither lost nor misread.",
            "Survival is apparent survival: leaving for good cannot be told from death.",
            "Animals with the same covariates, state and class share their probabilities.",
        ]

    @property
    def has_plain_detection(self) -> bool:
        """Whether a live animal's chance of being caught is just `detection`, as abundance needs."""
        return type(self).emission is CaptureModel.emission and self.spec.classes == 1

    def by_state(
        self, name: str, bears_on: Callable[[Steps], StepMask], **more: Any
    ) -> dict[str, Regression]:
        """A probability that a formula may give by `state`, and [fixed] may set, as a `Regression`."""
        entries = [one for one in self.spec.fixed_values() if one.name == name and one.condition is None]
        always = {mark for one in entries for mark in self.marks if one.state in (None, mark)}
        if not (free := [mark for mark in self.marks if mark not in always]):
            return {}

        def is_free(steps: Steps) -> StepMask:
            record = steps.seen if more.get("of") == "emission" else steps.events
            unset = np.full(len(steps), np.nan)
            return bears_on(steps) & np.isnan(
                [record.get(f"{name}/{mark}", unset) for mark in self.marks]
            ).any(axis=0)

        # A state that is always fixed borrows another's row, so that it gets no coefficient.
        states = _categories(tuple(free[0] if mark in always else mark for mark in self.marks), tuple(free))
        return {name: Regression(by_state={"state": states}, bears_on=is_free, **more)}

    def logits(self, name: str, logit: Logits, record: Record) -> Float[Array, "state *class"]:
        """The logit of a `by_state` probability in each state, or the value that [fixed] gives it."""
        found = logit[name] if name in logit else jnp.zeros(len(self.marks))
        for state, mark in enumerate(self.marks):
            if (fixed := record.get(f"{name}/{mark}")) is not None:
                found = found.at[state].set(jnp.where(jnp.isnan(fixed), found[state], fixed))
        return found

    def check(self, spec: Spec) -> None:
        valid = self.given(Spec(model=spec.model, formulas=spec.formulas)).regressions()
        for name, state, condition, _ in spec.fixed_values():
            if name not in valid:
                raise unknown("probability", name, valid, "[fixed]")
            if name in spec.formulas and state is None and condition is None:
                raise InputError(f"{name} is fixed, so it can have no formula. Remove one of the two.")


@functools.cache
def _categories(values: tuple[str, ...], levels: tuple[str, ...]) -> Values:
    return pd.Categorical(values, levels)


class CJS(CaptureModel):
    """One live state."""

    notation = Notation(several_states=False)
