"""The probabilities of the register model, and of the CJS and multistate models."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid
from jaxtyping import Array, Float

from popest_jax.register.data.transitions import ABROAD, DEAD, PROBABILITIES, product_terms
from popest_jax.register.models.patterns import PatternLogit
from popest_jax.register.solvers.recursion import LOG_ZERO, dot, take
from popest_jax.register.solvers.stretches import Model, Params, linear

Design = dict[str, Any]


class RegisterModel(Model):
    """Present, abroad or dead, seen through registers and recorded events."""

    paired: tuple[int, ...] = eqx.field(static=True)

    def logits(self, params: Params, design: Design) -> dict[str, Float[Array, " profile"]]:
        found = {name: self.predictor(params, name, design[name]) for name in PROBABILITIES if name in design}
        if "struck_off_at_once" in self.positions:
            found["struck_off_at_once"] = found["struck_off"] + self.coefficients(
                params, "struck_off_at_once"
            )
        return found

    def moves(self, params: Params, design: Design) -> Float[Array, " move"]:
        found = self.logits(params, design)
        logits = jnp.stack(list(found.values()), axis=1)
        logs = log_sigmoid(logits)
        factors, fixed = product_terms(tuple(found))
        return (dot(jnp.concatenate([logs, logs - logits], axis=1), factors) + LOG_ZERO * fixed).ravel()

    def patterns(self, params: Params, design: Design) -> PatternLogit:
        coefficients = self.coefficients(params, "registers")
        # Classes differ only in the intercept, which is the first column.
        shared, count = coefficients.mean(axis=1), coefficients.shape[-1]
        pairs = self.coefficients(params, "pairs") if self.paired else jnp.zeros((count, count))
        main = linear(design["registers"], shared)
        return PatternLogit(main, coefficients[0] - shared[0], pairs, self.paired)

    def absent_logits(self, params: Params, design: Design) -> dict[int, Float[Array, "profile register"]]:
        """The logits of false positives, for each state that has them."""
        names = {ABROAD: "false_positives", DEAD: "false_positives_after_death"}
        return {
            state: self.predictor(params, name, design[name])
            for state, name in names.items()
            if name in design
        }

    def shows(self, params: Params, design: Design) -> Float[Array, "show class"]:
        """The patterns of people who are present, then false positives counted from the end."""
        present = self.patterns(params, design).log_probability(design["pattern_profile"], design["pattern"])
        if "pattern_owner" in design:
            present = _summed(present, design["pattern_owner"])
        absent = []
        for by_profile in self.absent_logits(params, design).values():
            sign = design["absent_sign"]
            logs = log_sigmoid(sign * take(by_profile, design["absent_profile"][:, 0]))
            absent.append((jnp.abs(sign) * logs).sum(axis=1))
        if not absent:
            return present
        flipped = jnp.stack(absent, axis=1).ravel()[::-1, None]
        return jnp.concatenate([present, jnp.broadcast_to(flipped, (len(flipped), present.shape[1]))])


def _summed(logs: Float[Array, "pattern class"], owner: Array) -> Float[Array, "pattern class"]:
    """Add up the full patterns that look alike while some registers are not running."""
    top = jnp.full_like(logs, LOG_ZERO).at[owner].max(jax.lax.stop_gradient(logs))
    total = jnp.zeros_like(logs).at[owner].add(jnp.exp(logs - top[owner]))
    return top + jnp.log(jnp.where(total > 0, total, 1.0))


class CaptureModel(Model):
    """Alive in one of several states, or dead. With one live state this is the Cormack-Jolly-Seber model."""

    def movement(self, params: Params, design: Design) -> Float[Array, "profile origin destination"]:
        """Log-probabilities, with staying put as the baseline."""
        if "movement" not in design:
            return jnp.zeros((len(design["survival"]), 1, 1), params.dtype)
        return jax.nn.log_softmax(self.predictor(params, "movement", design["movement"][:, 0]))

    def moves(self, params: Params, design: Design) -> Float[Array, " move"]:
        survival = self.predictor(params, "survival", design["survival"])[..., None]
        alive = log_sigmoid(survival) + self.movement(params, design)
        return jnp.concatenate([alive, log_sigmoid(-survival)], axis=-1).ravel()

    def shows(self, params: Params, design: Design) -> Float[Array, "show class"]:
        """For each profile and state: missed, then seen."""
        detection = self.predictor(params, "detection", design["detection"])
        return log_sigmoid(jnp.stack([-detection, detection], axis=2)).reshape(-1, detection.shape[-1])
