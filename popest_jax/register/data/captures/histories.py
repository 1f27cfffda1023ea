"""Checked capture histories, and the steps that a model reads."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int

from popest_jax.formulas.parsing import Values
from popest_jax.register.data.covariates import Covariate
from popest_jax.register.data.spec import Spec
from popest_jax.register.data.steps import Columns, StepInts, Steps, spans
from popest_jax.tables import name_key

# What a history holds where it has no state: UNIDENTIFIED is seen alive, and RECOVERED found dead since the
# occasion before.
MISSED, NOT_SURVEYED, UNIDENTIFIED, RECOVERED = -1, -2, -3, -4
# The variables that need no column.
DERIVED = ("time", "years_since_entry", "elapsed", "newly_marked", "trap_aware")
# The logit of a probability that is fixed at 1.
CERTAIN = 1e30


class Notation(NamedTuple):
    """How a model's histories are written.

    Attributes:
        several_states: a digit or letter names the state. Otherwise a capture is 1.
        unidentified: U stands for a capture whose state is unknown.
        live_dead: each occasion has two marks, the second 1 if the animal was found dead before the next.
    """

    several_states: bool = True
    unidentified: bool = False
    live_dead: bool = False


def is_caught(seen: Int[np.ndarray, "*shape"]) -> Bool[np.ndarray, "*shape"]:
    """Where an animal was seen alive."""
    return (seen >= 0) | (seen == UNIDENTIFIED)


@dataclasses.dataclass(frozen=True)
class Histories:
    """Histories, each of which may stand for several animals.

    Attributes:
        marks: the names of the live states.
        seen: each capture's position among those, or one of the constants above.
        release, lengths: the occasion of first capture, and for how many the animal is followed.
        lost: the animal was not let go after its last capture.
        clock: when each occasion was, in the unit of time that survival refers to.
        covariates: their codes have an axis for the occasions. Either axis may have length 1.
    """

    spec: Spec
    marks: tuple[str, ...]
    seen: Int[np.ndarray, "animal occasion"]
    counts: Float[np.ndarray, " animal"]
    release: Int[np.ndarray, " animal"]
    lengths: Int[np.ndarray, " animal"]
    lost: Bool[np.ndarray, " animal"]
    clock: Float[np.ndarray, " occasion"]
    covariates: dict[str, Covariate]

    @property
    def traits(self) -> dict[str, Any]:
        return {"marks": self.marks}

    @property
    def times(self) -> range:
        return range(1, self.seen.shape[1] + 1)

    def under(self, spec: Spec) -> Self:
        return dataclasses.replace(self, spec=spec)

    def take(self, people: Int[np.ndarray, " member"]) -> Self:
        arrays = {
            name: getattr(self, name)[people] for name in ("seen", "counts", "release", "lengths", "lost")
        }
        covariates = {
            name: values.take(people) if len(values.codes) == len(self.counts) else values
            for name, values in self.covariates.items()
        }
        return dataclasses.replace(self, **arrays, covariates=covariates)

    def steps(self) -> Steps:
        animal, time = np.repeat(np.arange(len(self.counts)), self.lengths), spans(self.release, self.lengths)
        mark, first = self.seen[animal, time], time == self.release[animal]
        events = {
            "released": np.where(first, mark, MISSED),
            "recovered": mark == RECOVERED,
            "interval": np.where(first, 1.0, np.diff(self.clock, prepend=0)[time]),
        }
        seen = {"mark": np.where(first | (mark == RECOVERED), NOT_SURVEYED, mark)}
        for name, logits in self.fixed_logits(animal, time).items():
            # A move has the values of the occasion before it.
            events[name], seen[name] = np.where(first, np.nan, np.roll(logits, 1)), logits
        return Steps(animal, time, first, events, seen, partial(self.variable, animal, time))

    def fixed_logits(self, animal: StepInts, time: StepInts) -> dict[str, Float[np.ndarray, " step"]]:
        """Under names such as "detection/A": the logit that [fixed] gives, and NaN where it gives none."""
        found: dict[str, np.ndarray] = {}
        for name, state, condition, value in self.spec.fixed_values():
            holds = True if condition is None else condition.evaluate(partial(self.variable, animal, time))
            with np.errstate(divide="ignore"):
                logit = np.clip(np.log(value) - np.log1p(-value), -CERTAIN, CERTAIN)
            for mark in self.marks:
                if state in (None, mark):
                    before = found.get(f"{name}/{mark}", np.full(len(time), np.nan))
                    found[f"{name}/{mark}"] = np.where(np.asarray(holds) == 1, logit, before)
        return found

    def variable(self, animal: StepInts, time: StepInts, name: str) -> Values:
        """A covariate's value for these animals on these occasions."""
        key = name_key(name)
        if key in self.covariates:
            codes, values = self.covariates[key]
            rows, columns = codes.shape
            return Covariate(codes[animal % rows, time % columns], values).at(slice(None))
        match key:
            case "time":
                return time + 1.0
            case "elapsed":
                return self.clock[time] - self.clock[0]
            case "yearssinceentry":
                return self.clock[time] - self.clock[self.release[animal]]
            case "newlymarked":
                return (time == self.release[animal]).astype(float)
            case "trapaware":
                return (is_caught(self.seen[animal, time - 1]) & (time > 0)).astype(float)
        assert key == "age" and self.spec.birth_time, name
        return self.clock[time] - np.asarray(self.variable(animal, time, self.spec.birth_time))

    def decoded(self, steps: Steps, columns: Columns) -> Columns:
        return columns
