"""The probabilities of the register model, and of the CJS and multistate models."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import log_sigmoid
from jaxtyping import Array, Float

from popest_jax.register.engine import Model, Params
from popest_jax.register.recursion import LOG_ZERO, take
from popest_jax.register.transitions import ABROAD, DEAD, PROBABILITIES, product_terms

Design = dict[str, Any]


class Patterns(NamedTuple):
    """A pattern's log-probability is `low[.., i] + high[.., j] + pairs[i, j]`, for its two halves i and j."""

    low: Float[Array, "profile class low"]
    high: Float[Array, "profile class high"]
    pairs: Float[Array, "low high"]


def bits(count: int) -> Float[np.ndarray, "pattern register"]:
    """Which of `count` registers each pattern holds."""
    return (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(float)


def _dot(left: Array | np.ndarray, right: Array | np.ndarray) -> Array:
    # An accelerator's default precision is too coarse for a likelihood.
    return jnp.matmul(left, right, precision="highest")


def independent_patterns(logits: Float[Array, "*batch register"]) -> Float[Array, "*batch pattern"]:
    return _dot(logits, bits(logits.shape[-1]).T) + log_sigmoid(-logits).sum(axis=-1, keepdims=True)


class RegisterModel(Model):
    """Present, abroad or dead, seen through registers and recorded events."""

    has_pairs: bool = eqx.field(static=True)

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
        return (_dot(jnp.concatenate([logs, logs - logits], axis=1), factors) + LOG_ZERO * fixed).ravel()

    def patterns(self, params: Params, design: Design) -> Patterns:
        """Split in two halves, the sum over all 2^K patterns is one small matrix product."""
        logits = self.predictor(params, "registers", design["registers"])
        count = logits.shape[-1]
        half = count // 2
        low, high = independent_patterns(logits[..., :half]), independent_patterns(logits[..., half:])
        if not self.has_pairs:
            return Patterns(low, high, jnp.zeros((low.shape[-1], high.shape[-1]), low.dtype))
        terms, first, second = self.coefficients(params, "pairs"), bits(half), bits(count - half)
        within_low = (_dot(first, terms[:half, :half]) * first).sum(axis=1)
        within_high = (_dot(second, terms[half:, half:]) * second).sum(axis=1)
        pairs = within_low[:, None] + within_high + _dot(_dot(first, terms[:half, half:]), second.T)
        pairs -= jax.lax.stop_gradient(pairs.max() + pairs.min()) / 2
        total = (_dot(jnp.exp(low), jnp.exp(pairs)) * jnp.exp(high)).sum(axis=-1, keepdims=True)
        scale = jax.lax.stop_gradient(total)
        return Patterns(low - jnp.log(scale) - jnp.log(total / scale), high, pairs)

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
        low, high, pairs = self.patterns(params, design)
        profile, classes = design["pattern_profile"], low.shape[1]
        second, first = jnp.divmod(design["pattern"], low.shape[-1])
        present = take(low.swapaxes(1, 2).reshape(-1, classes), profile * low.shape[-1] + first) + take(
            high.swapaxes(1, 2).reshape(-1, classes), profile * high.shape[-1] + second
        )
        if self.has_pairs:
            present += take(pairs.T.ravel(), design["pattern"])[:, None]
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
        return jnp.concatenate([present, jnp.broadcast_to(flipped, (len(flipped), classes))])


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
