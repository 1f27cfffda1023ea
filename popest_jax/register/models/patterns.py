"""The multinomial logit over all 2^K patterns of registers, without forming 2^K terms for each profile."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import softplus
from jaxtyping import Array, Bool, Float, Int

from popest_jax.register.models.base import dot


def bits(count: int) -> Float[np.ndarray, "pattern register"]:
    """Which of `count` registers each pattern holds."""
    return (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(float)


def holds(pattern: Int[Array, ""], count: int) -> Bool[Array, " register"]:
    return pattern >> jnp.arange(count, dtype=pattern.dtype) & 1 == 1


def _by_halves(values: Float[Array, "*batch register"]) -> tuple[Array, Array]:
    """Each half's sum of `values` over the registers in each of its patterns, less the largest such sum."""
    halves = jnp.split(values, [values.shape[-1] // 2], axis=-1)
    low, high = (dot(half, bits(half.shape[-1]).T) - _largest(half)[..., None] for half in halves)
    return low, high


def _largest(values: Float[Array, "*batch register"]) -> Float[Array, "*batch"]:
    return jax.lax.stop_gradient(jnp.maximum(values, 0).sum(axis=-1))


def _pattern_sums(
    shifts: Float[Array, "class register"], pairs: Float[Array, "register register"]
) -> Float[Array, "class low high"]:
    half = len(pairs) // 2
    low, high = bits(half), bits(len(pairs) - half)
    within_low = (dot(low, pairs[:half, :half]) * low).sum(axis=1) + dot(shifts[:, :half], low.T)
    within_high = (dot(high, pairs[half:, half:]) * high).sum(axis=1) + dot(shifts[:, half:], high.T)
    return within_low[:, :, None] + within_high[:, None] + dot(dot(low, pairs[:half, half:]), high.T)


class PatternLogit(NamedTuple):
    """A pattern y has the weight exp(y . (main + spread * shifts) + y' pairs y).

    `pairs` is upper triangular, and `paired` lists the registers that have a term in it. Without a `spread`,
    the classes go into small tables, so that a profile's own work is done once for all of them.
    """

    main: Float[Array, " register"]
    shifts: Float[Array, "class register"]
    pairs: Float[Array, "register register"]
    paired: tuple[int, ...]
    spread: Float[Array, " register"] | None = None

    @property
    def logits(self) -> Float[Array, "class register"]:
        return self.main + (self.shifts if self.spread is None else self.spread * self.shifts)

    def log_weight(self, pattern: Int[Array, ""]) -> Float[Array, " class"]:
        if self.spread is not None:
            by_class = dot(jnp.where(holds(pattern, len(self.main)), self.spread, 0.0), self.shifts.T)
            return by_class + self._one_class(self.main).log_weight(pattern)
        shared = _pattern_sums(self.shifts, self.pairs).T.reshape(-1, len(self.shifts))
        own = jnp.where(holds(pattern, len(self.main)), self.main, 0.0).sum()
        return own + shared.at[pattern].get(mode="promise_in_bounds")

    def log_normaliser(self) -> Float[Array, " class"]:
        """Registers in no pair factor out. The sum over the others is a product between their two halves."""
        if self.spread is not None:
            return jax.vmap(lambda main: self._one_class(main).log_normaliser()[0])(self.logits)
        paired = np.array(self.paired, int)
        alone = np.setdiff1d(np.arange(len(self.pairs)), paired)
        total = softplus(self.main[alone] + self.shifts[:, alone]).sum(axis=-1)
        if not self.paired:
            return total
        main, logs = (
            self.main[paired],
            _pattern_sums(self.shifts[:, paired], self.pairs[np.ix_(paired, paired)]),
        )
        # Taking the middle away before `exp` leaves the most room at both ends.
        middle = jax.lax.stop_gradient(logs.max(axis=(1, 2)) + logs.min(axis=(1, 2))) / 2
        low, high = map(jnp.exp, _by_halves(main))
        sums = (dot(low, jnp.exp(logs - middle[:, None, None]).swapaxes(0, 1)) * high).sum(axis=1)
        # Dividing first keeps a derivative from squaring a tiny sum.
        scale = jax.lax.stop_gradient(sums)
        return total + _largest(main) + middle + jnp.log(scale) + jnp.log(sums / scale)

    def summed_over(
        self, pattern: Int[Array, ""], running: Int[Array, ""], some: tuple[int, ...]
    ) -> Float[Array, " class"]:
        """What `log_weight` gains when those of `some` registers that are not running may hold anything."""
        places, count = np.array(some), len(self.main)
        main = self.main + dot(holds(pattern, count).astype(self.main.dtype), self.pairs + self.pairs.T)
        main = jnp.where(holds(running, count), -1e4, main)[places]
        paired = tuple(place for place, register in enumerate(some) if register in self.paired)
        spread = None if self.spread is None else self.spread[places]
        rest = PatternLogit(main, self.shifts[:, places], self.pairs[np.ix_(places, places)], paired, spread)
        return rest.log_normaliser()

    def on_each_register(self) -> Float[Array, "class register"]:
        """The chance of being on a register is the slope of the log normaliser in that register's logit."""
        slopes = jax.grad(lambda main: self._one_class(main).log_normaliser()[0])
        return jax.vmap(slopes)(self.logits)

    def _one_class(self, main: Float[Array, " register"]) -> "PatternLogit":
        blank = jnp.zeros((1, len(self.main)), self.main.dtype)
        return PatternLogit(main, blank, self.pairs, self.paired)
