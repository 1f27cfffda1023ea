"""Loops over a handful of numbers, where the cost of launching each operation outweighs its arithmetic."""

from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, jaxprs_in_params

from popest_jax.runtime import platform

Output = TypeVar("Output")
Density = TypeVar("Density", bound=Callable[..., Any])

_TINY: set[Callable[..., Any]] = set()
_PAYS = jax.__version_info__[:2] == (0, 10)  # Later releases are as fast without it.
_NEXT_TO_NOTHING = -1.234567e-307
_LIBRARY_SUM = 4096  # XLA hands a sum of this many terms to a library, which a kernel cannot call.
_PLAIN_OPERATIONS = frozenset(
    """
    abs add add_any and asinh atan bitcast_convert_type broadcast_in_dim ceil clamp closed_call concatenate
    cond convert_element_type copy cos custom_jvp_call custom_vmap_call digamma div dynamic_slice
    dynamic_update_slice eq erf erfc exp expm1 floor gather ge gt integer_pow iota is_finite jit le lgamma
    log log1p logistic lt max maybe_set min mul ne neg nonbatchable not optimization_barrier or pad
    population_count pow random_bits random_fold_in random_split random_unwrap random_wrap rem reshape rev
    rsqrt scan select_if_vmap select_n shift_left shift_right_arithmetic shift_right_logical sign sin slice
    split sqrt square squeeze stack stop_gradient sub tanh transpose unstack unvmap_any unvmap_max while
    xla_metadata_value xor
    """.split()  # noqa: SIM905
)


def one_kernel(function: Callable[..., Output]) -> Callable[..., Output]:
    """Have XLA's CPU compiler emit `function` as one machine-code routine, as it does for tiny loops.

    That leans on an internal attribute, so it is done only on the release of JAX where it pays, and only to
    a function whose every operation is known to allow it.
    """
    if not _PAYS or platform() != "cpu":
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

        compiled = jax.jit(kernel)
        passed = jax.lax.optimization_barrier([leaf for leaf in leaves if np.size(leaf)])
        output = compiled(passed)
        if not _can_be_one(compiled.trace(passed).jaxpr.jaxpr):
            return output
        return cast(Output, set_xla_metadata(output, xla_cpu_small_call="true", inlineable="false"))

    return tagged


def tiny(log_density: Density) -> Density:
    """Mark a log density that takes microseconds, so that the loops around it become one kernel."""
    _TINY.add(log_density)
    return log_density


def loop_around(log_density: Callable[..., Any], loop: Callable[..., Output]) -> Callable[..., Output]:
    """A loop that calls `log_density`: as `one_kernel` if that is `tiny`, and otherwise as it is."""
    return one_kernel(loop) if log_density in _TINY else loop


def _can_be_one(jaxpr: Jaxpr) -> bool:
    for equation in jaxpr.eqns:
        name, sizes = equation.primitive.name, [getattr(part.aval, "size", 1) for part in equation.invars]
        if name.startswith(("reduce", "dot_general", "arg", "cum")):
            allowed = max(sizes) < _LIBRARY_SUM
        elif name.startswith("scatter"):
            allowed = sizes[1] == 1  # XLA turns a scatter to one place into a plain update.
        else:
            allowed = name in _PLAIN_OPERATIONS
        if not (allowed and all(map(_can_be_one, jaxprs_in_params(equation.params)))):
            return False
    return True


def transformable_kernel(function: Callable[..., Output]) -> Callable[..., Output]:
    """`one_kernel` that falls back to plain code under `vmap` and `jvp`, which can bring in scatters."""
    batchable = jax.custom_batching.custom_vmap(one_kernel(function))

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
            function, jax.tree.map(partial(np.take, indices=chosen, axis=0), rows), data, count
        )
        pieces.append({name: np.asarray(found[name])[:count] for name in keep or found})
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}


@partial(jax.jit, static_argnums=0)
def _map_batch(function: Callable[[Any, Any], Any], rows: Any, data: Any, count: int) -> Any:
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

    return one_kernel(loop)(rows, data, jnp.asarray(count))
