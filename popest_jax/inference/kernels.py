"""Loops over a handful of numbers, where the cost of launching each operation outweighs its arithmetic."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata

from popest_jax.runtime import platform

Output = TypeVar("Output")

_NEXT_TO_NOTHING = -1.234567e-307


def one_kernel(function: Callable[..., Output], wanted: bool = True) -> Callable[..., Output]:
    """Have XLA's CPU compiler emit `function` as one machine-code routine, as it does for tiny loops.

    The function must not scatter, sort, factorise a matrix, call back to Python, or sum 4,096 terms or
    more in one reduction.
    """
    if not wanted or platform() != "cpu":
        return function

    def tagged(*arguments: Any) -> Output:
        leaves, structure = jax.tree.flatten(arguments)

        # XLA cannot emit a routine that ignores an argument. So empty arrays are not passed, constants are
        # hidden from folding, and every argument adds to the outputs a zero that the compiler cannot see.
        def kernel(passed: list[Any]) -> Any:
            firsts = (leaf.ravel()[0].astype(float) for leaf in passed)
            zero = sum(jnp.where(first == _NEXT_TO_NOTHING, first, 0.0) for first in firsts)
            remaining = iter(passed)
            restored = [
                next(remaining) if np.size(leaf) else np.zeros(leaf.shape, leaf.dtype) for leaf in leaves
            ]
            output = function(*structure.unflatten(restored))
            return jax.tree.map(lambda leaf: leaf + jnp.asarray(zero, leaf.dtype), output)

        output = jax.jit(kernel)(jax.lax.optimization_barrier([leaf for leaf in leaves if np.size(leaf)]))
        return set_xla_metadata(output, xla_cpu_small_call="true", inlineable="false")  # pyright: ignore[reportReturnType]

    return tagged


def transformable_kernel(function: Callable[..., Output], wanted: bool = True) -> Callable[..., Output]:
    """`one_kernel` that falls back to plain code under `vmap` and `jvp`, which can bring in scatters."""
    batchable = jax.custom_batching.custom_vmap(one_kernel(function, wanted))

    @batchable.def_vmap
    def _batched(size: int, batched: Any, *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        output = jax.vmap(function, axes, axis_size=size)(*arguments)
        return output, jax.tree.map(lambda _: True, output)

    kernel = jax.custom_jvp(lambda *arguments: batchable(*arguments))
    kernel.defjvp(lambda primals, tangents: jax.jvp(function, primals, tangents))
    return kernel


def map_rows(
    function: Callable[[Any, Any], Mapping[str, Any]],
    rows: Any,
    data: Any,
    *,
    batch: int,
    fused: bool,
    keep: Collection[str] | None = None,
) -> dict[str, np.ndarray]:
    """Stack `function(row, data)` over any number of rows, with one compiled program.

    `rows` is a pytree of NumPy arrays with a common first axis. `keep` names the outputs that are wanted.
    """
    total, pieces = len(jax.tree.leaves(rows)[0]), []
    for first in range(0, total, batch):
        count = min(batch, total - first)
        chosen = np.minimum(np.arange(first, first + batch), total - 1)
        found = _map_batch(
            function, fused, jax.tree.map(partial(np.take, indices=chosen, axis=0), rows), data, count
        )
        pieces.append({name: np.asarray(found[name])[:count] for name in keep or found})
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


@partial(jax.jit, static_argnums=(0, 1))
def _map_batch(function: Callable[[Any, Any], Any], fused: bool, rows: Any, data: Any, count: int) -> Any:
    def loop(rows: Any, data: Any, count: Any) -> Any:
        @jax.jit
        def one(index: Any) -> Any:
            return function(jax.tree.map(lambda leaf: leaf[index], rows), data)

        def store(index: Any, outputs: Any) -> Any:
            put = partial(jax.lax.dynamic_update_index_in_dim, index=index, axis=0)
            return jax.tree.map(put, outputs, one(index))

        batch, zero = len(jax.tree.leaves(rows)[0]), jnp.zeros((), jnp.int32)
        blank = jax.tree.map(
            lambda leaf: jnp.zeros((batch, *leaf.shape), leaf.dtype), jax.eval_shape(one, zero)
        )
        return jax.lax.fori_loop(zero, count.astype(jnp.int32), store, blank)

    return one_kernel(loop, fused)(rows, data, jnp.asarray(count))
