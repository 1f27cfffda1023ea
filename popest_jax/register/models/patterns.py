"""The multinomial logit over all 2^K patterns of registers, without forming 2^K terms for each profile."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import softplus
from jaxtyping import Array, Bool, Float, Int

from popest_jax.register.models.base import dot, once, total


def bits(count: int) -> Float[np.ndarray, "pattern register"]:
    """Which of `count` registers each pattern holds."""
    return (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(float)


def holds(pattern: Int[Array, ""], count: int) -> Bool[Array, " register"]:
    """Which of `count` registers one pattern holds."""
    return pattern >> jnp.arange(count, dtype=pattern.dtype) & 1 == 1


def _by_halves(values: Float[Array, "*batch register"]) -> tuple[Array, Array]:
    """Each half's sum of `values` over the registers in each of its patterns, less the largest such sum."""
    halves = jnp.split(values, [values.shape[-1] // 2], axis=-1)
    # The subtraction stands apart, since `exp` is several times slower with it fused in.
    low, high = (once(dot(half, bits(half.shape[-1]).T) - _largest(half)[..., None]) for half in halves)
    return low, high


def _largest(values: Float[Array, "*batch register"]) -> Float[Array, "*batch"]:
    return once(total(jnp.maximum(jax.lax.stop_gradient(values), 0)))


def _pair_sums(pairs: Float[Array, "register register"]) -> Float[Array, "high low"]:
    """y' pairs y for every pattern y, by its two halves, as one matrix product."""
    half = len(pairs) // 2
    low, high = bits(half), bits(len(pairs) - half)
    within_low = total(dot(low, pairs[:half, :half]) * low)
    within_high = total(dot(high, pairs[half:, half:]) * high)
    left = jnp.column_stack([high, within_high, jnp.ones_like(within_high)])
    right = jnp.column_stack([dot(low, pairs[:half, half:]), jnp.ones_like(within_low), within_low])
    return dot(left, right.T)


class PatternLogit(NamedTuple):
    """A pattern y has the weight exp(y . (main + spread * shifts) + y' pairs y).

    `pairs` is upper triangular, and `paired` lists the registers that have a term in it.
    """

    main: Float[Array, " register"]
    shifts: Float[Array, "class register"]
    pairs: Float[Array, "register register"]
    paired: tuple[int, ...]
    spread: Float[Array, " register"] | float = 1.0

    @property
    def logits(self) -> Float[Array, "class register"]:
        """Each register's own term, in each class."""
        return self.main + self.spread * self.shifts

    def log_weight(self, pattern: Int[Array, ""]) -> Float[Array, " class"]:
        """The log of one pattern's weight."""
        y = holds(pattern, len(self.main))
        common = total(jnp.where(y, self.main, 0.0))
        if self.paired:
            common += _pair_sums(self.pairs).ravel().at[pattern].get(mode="promise_in_bounds")
        return once(common) + dot(jnp.where(y, self.spread, 0.0), self.shifts.T)

    def log_normaliser(self) -> Float[Array, " class"]:
        """Registers in no pair factor out. The sum over the others is a product between their two halves."""
        paired = np.array(self.paired, int)
        apart = total(softplus(self.logits[:, np.setdiff1d(np.arange(len(self.pairs)), paired)]))
        if not self.paired:
            return apart
        logits, logs = self.logits[:, paired], _pair_sums(self.pairs[np.ix_(paired, paired)])
        # Taking the middle away before `exp` leaves the most room at both ends.
        middle = jax.lax.stop_gradient(logs.max() + logs.min()) / 2
        low, high = map(jnp.exp, _by_halves(logits))
        sums = total(dot(low, once(jnp.exp(logs - middle).T)) * high)
        # Dividing first keeps a derivative from squaring a tiny sum.
        scale = jax.lax.stop_gradient(sums)
        return apart + _largest(logits) + middle + jnp.log(scale) + jnp.log(sums / scale)

    def summed_over(
        self, pattern: Int[Array, ""], running: Int[Array, ""], some: tuple[int, ...]
    ) -> Float[Array, " class"]:
        """What `log_weight` gains when those of `some` registers that are not running may hold anything."""
        places, count = np.array(some), len(self.main)
        main = self.main + dot(holds(pattern, count).astype(self.main.dtype), self.pairs + self.pairs.T)
        main = jnp.where(holds(running, count), -1e4, main)[places]
        paired = tuple(place for place, register in enumerate(some) if register in self.paired)
        spread = jnp.broadcast_to(self.spread, count)[places]
        rest = PatternLogit(main, self.shifts[:, places], self.pairs[np.ix_(places, places)], paired, spread)
        return rest.log_normaliser()

    def on_each_register(self) -> Float[Array, "class register"]:
        """The chance of being on a register is the slope of the log normaliser in that register's logit."""
        plain = self._replace(main=jnp.zeros_like(self.main), spread=1.0)
        return jax.grad(lambda logits: plain._replace(shifts=logits).log_normaliser().sum())(self.logits)
