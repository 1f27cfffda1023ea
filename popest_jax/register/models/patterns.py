"""The multinomial logit over all 2^K patterns of registers, without forming 2^K terms for each profile."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.nn import softplus
from jaxtyping import Array, Float, Int

from popest_jax.register.solvers.recursion import dot, take


class Patterns(NamedTuple):
    """A pattern's log-probability is `low[.., i] + high[.., j] + pairs[i, j]`, for its two halves i and j."""

    low: Float[Array, "profile class low"]
    high: Float[Array, "profile class high"]
    pairs: Float[Array, "low high"]


def bits(count: int) -> Float[np.ndarray, "pattern register"]:
    """Which of `count` registers each pattern holds."""
    return (np.arange(2**count)[:, None] >> np.arange(count) & 1).astype(float)


def _by_halves(values: Float[Array, "*batch register"]) -> tuple[Array, Array]:
    """Each half's sum of `values` over the registers in each of its patterns, less the largest such sum."""
    halves = jnp.split(values, [values.shape[-1] // 2], axis=-1)
    low, high = (dot(half, bits(half.shape[-1]).T) - _largest(half)[..., None] for half in halves)
    return low, high


def _largest(values: Float[Array, "*batch register"]) -> Float[Array, "*batch"]:
    return jax.lax.stop_gradient(jnp.maximum(values, 0).sum(axis=-1))


def _pair_sums(terms: Float[Array, "register register"]) -> Float[Array, "low high"]:
    half = len(terms) // 2
    low, high = bits(half), bits(len(terms) - half)
    within_low = (dot(low, terms[:half, :half]) * low).sum(axis=1)
    within_high = (dot(high, terms[half:, half:]) * high).sum(axis=1)
    return within_low[:, None] + within_high + dot(dot(low, terms[:half, half:]), high.T)


def _pattern_sums(
    shifts: Float[Array, "class register"], terms: Float[Array, "register register"]
) -> Float[Array, "class low high"]:
    low, high = _by_halves(shifts)
    return low[:, :, None] + high[:, None] + _pair_sums(terms) + _largest(shifts)[:, None, None]


def _middle(logs: Float[Array, "*batch low high"]) -> Float[Array, "*batch"]:
    """Taking this away before `exp` leaves the most room at both ends."""
    return jax.lax.stop_gradient(logs.max(axis=(-2, -1)) + logs.min(axis=(-2, -1))) / 2


class PatternLogit(NamedTuple):
    """A register's logit is its profile's `main` plus its class's `shifts`.

    `pairs` is upper triangular, and `paired` lists the registers that have a term in it.
    """

    main: Float[Array, "profile register"]
    shifts: Float[Array, "class register"]
    pairs: Float[Array, "register register"]
    paired: tuple[int, ...]

    def log_normaliser(self) -> Float[Array, "profile class"]:
        """Registers in no pair factor out. The sum over the others is a product between their two halves."""
        paired = np.array(self.paired, int)
        alone = np.setdiff1d(np.arange(len(self.pairs)), paired)
        total = softplus(self.main[:, None, alone] + self.shifts[:, alone]).sum(axis=-1)
        if not self.paired:
            return total
        # The classes go into the small matrix, so that a profile's own work is done once for all of them.
        main, shifts = self.main[:, paired], self.shifts[:, paired]
        logs = _pattern_sums(shifts, self.pairs[np.ix_(paired, paired)])
        middle = _middle(logs)
        low, high = map(jnp.exp, _by_halves(main))
        sums = jnp.stack(
            [(dot(low, one) * high).sum(axis=1) for one in jnp.exp(logs - middle[:, None, None])], 1
        )
        # Dividing first keeps a derivative from squaring a tiny sum.
        scale = jax.lax.stop_gradient(sums)
        taken_away = _largest(main)[:, None] + middle
        return total + taken_away + jnp.log(scale) + jnp.log(sums / scale)

    def log_probability(
        self, profile: Int[Array, " record"], pattern: Int[Array, " record"]
    ) -> Float[Array, "record class"]:
        holds = pattern[:, None] >> jnp.arange(len(self.pairs), dtype=pattern.dtype) & 1
        own = jnp.where(holds, take(self.main, profile), 0.0).sum(axis=1, keepdims=True)
        shared = _pattern_sums(self.shifts, self.pairs).T.reshape(-1, len(self.shifts))
        return own + take(shared, pattern) - take(self.log_normaliser(), profile)

    def every_pattern(self) -> Patterns:
        logits, pairs = self.main[:, None] + self.shifts, _pair_sums(self.pairs)
        low, high = _by_halves(logits)
        rest = _largest(logits) + _middle(pairs) - self.log_normaliser()
        return Patterns(low + rest[..., None], high, pairs - _middle(pairs))
