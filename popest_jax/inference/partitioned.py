"""A weighted log-likelihood whose independent units lie in partitions, each evaluated by some worker."""

import dataclasses
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float

from popest_jax.inference.directions import Vector
from popest_jax.inference.workers import Workers
from popest_jax.runtime import batch_size, has_float64, platform

# (params, data, weights) -> the sum over units of weight times log-likelihood. It must be hashable and,
# to reach another process, defined at the top of a module.
LogLikelihood = Callable[[Vector, Any, Float[Array, "*unit"]], Float[Array, ""]]

# Working memory of one evaluation, as a multiple of the size of its data.
_WORKSPACE = 24
_MOST_TOGETHER = 64
# Forward differences are kept if central ones confirm their weakest curvatures to this share.
_CHECKED, _AGREEMENT = 3, 1e-5
_CENTRAL_STEP = float(np.finfo(float).eps) ** (1 / 3)
GRADIENT, BY_UNIT = 1, 2

Method = Literal["exact", "central", "forward"]
Rows = Float[Array | np.ndarray, "parameter output"]


class Sample(NamedTuple):
    """Any pytree of data, and a weight for each of its units. Padding has weight zero."""

    data: Any
    weights: Float[ArrayLike, "*unit"]


class Scores(NamedTuple):
    """The scores' summed outer products, and the largest squared influences by unit and by quantity."""

    outer: Float[np.ndarray, "parameter parameter"]
    influence: Float[np.ndarray, "quantity parameter"]
    by_unit: list[Float[np.ndarray, "*unit"]]
    by_quantity: Float[np.ndarray, " quantity"]

    def resting_on_few(self, share: float) -> Bool[np.ndarray, " quantity"]:
        """Whether one unit carries over this share of each quantity's variance."""
        return self.by_quantity > share * np.einsum("qp,qp->q", self.influence @ self.outer, self.influence)


def side_by_side(data: Any, most: int) -> int | None:
    """How many evaluations on these data go under one `vmap`, as `lax.map` takes it.

    An accelerator needs many to be kept busy. A CPU core is fastest with one, whose tables stay in its cache.
    """
    if platform() == "cpu":
        return None
    size = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(data))
    return batch_size(_WORKSPACE * size, most)


def at_points(function: Callable[..., Any], static: Hashable, points: np.ndarray, data: Any) -> Any:
    """A compiled `function(static, point, data)` at each of the points, stacked as NumPy arrays.

    An accelerator gets them all in one program, under `vmap`. A CPU calls the program that it has already.
    """
    data, together = jax.device_put(data), side_by_side(data, _MOST_TOGETHER)
    if together is None:
        found = jax.device_get([function(static, point, data) for point in points])
        return jax.tree.map(lambda *rows: np.array(rows), *found)
    padded = np.resize(points, (-(-len(points) // together) * together, points.shape[1]))
    found = jax.device_get(in_batches(function, static, together, padded, data))
    return jax.tree.map(lambda rows: rows[: len(points)], found)


@partial(jax.jit, static_argnums=(0, 1, 2))
def in_batches(
    function: Callable[..., Any], static: Hashable, together: int, points: Array, data: Any
) -> Any:
    """The one program that `at_points` runs on an accelerator."""
    return jax.lax.map(lambda point: function(static, point, data), points, batch_size=together)


@partial(jax.jit, static_argnums=0)
def _evaluate(log_likelihood: LogLikelihood, params: Vector, sample: Sample) -> tuple[Array, Vector, Array]:
    """The value, the gradient, and each unit's own log-likelihood, which is the slope in its weight."""
    value, (gradient, by_unit) = jax.value_and_grad(log_likelihood, (0, 2))(params, *sample)
    return value, gradient, by_unit.ravel()


def _value_and_gradient(
    log_likelihood: LogLikelihood, params: np.ndarray, sample: Sample
) -> tuple[Array, Vector]:
    return _evaluate(log_likelihood, params, sample)[:2]


def _along(
    log_likelihood: LogLikelihood, params: np.ndarray, directions: np.ndarray, sample: Sample, output: int
) -> Float[np.ndarray, "direction output"]:
    step = 1e-6 if has_float64() else 1e-2
    points = np.vstack([params, params + step * directions])
    values = at_points(_evaluate, log_likelihood, points, sample)[output].astype(float)
    return (values[1:] - values[0]) / step


def curvature_along(
    log_likelihood: LogLikelihood, params: np.ndarray, directions: np.ndarray, sample: Sample
) -> Float[np.ndarray, "direction parameter"]:
    """Minus the Hessian times each direction, by forward differences, which in float32 are rough."""
    return -_along(log_likelihood, params, directions, sample, GRADIENT)


def _differences(
    log_likelihood: LogLikelihood, params: np.ndarray, sample: Sample, outputs: tuple[int, ...], central: bool
) -> list[Rows]:
    """Derivatives of some outputs of `_evaluate`. They need float64, but no other program."""
    step = _CENTRAL_STEP if central else float(np.finfo(float).eps) ** 0.4
    steps, count = step * np.eye(len(params)), len(params)
    points = np.vstack([params + steps, params - steps if central else params])
    found = at_points(_evaluate, log_likelihood, points, sample)
    return [(found[output][:count] - found[output][count:]) / (step * (1 + central)) for output in outputs]


@partial(jax.jit, static_argnums=(0, 3))
def _exact(
    log_likelihood: LogLikelihood, params: Vector, sample: Sample, outputs: tuple[int, ...]
) -> list[Array]:
    """The same by forward differentiation, a few parameters at a time to bound the memory."""
    slopes = jax.grad(log_likelihood, tuple(0 if output == GRADIENT else 2 for output in outputs))
    _, along = jax.linearize(lambda point: [part.ravel() for part in slopes(point, *sample)], params)
    axes = jnp.eye(len(params), dtype=params.dtype)
    return jax.lax.map(along, axes, batch_size=side_by_side(sample.data, len(params)))


def derivatives(
    log_likelihood: LogLikelihood,
    params: np.ndarray,
    sample: Sample,
    outputs: tuple[int, ...],
    method: Method,
) -> list[Rows]:
    """The Hessian for `GRADIENT`, and each unit's score for `BY_UNIT`.

    Central differences give about ten digits, and forward ones six in half the time. Exact scores take half
    that time again, but need a program of their own; in float32 everything is exact.
    """
    if method == "exact" or not has_float64():
        return _exact(log_likelihood, params, sample, outputs)
    return _differences(log_likelihood, params, sample, outputs, method == "central")


@jax.jit
def _summarise(scores: Rows, weights: Array, influence: Array) -> tuple[Array, Array, Array]:
    """Done on the device, since the scores are far larger than what is kept of them."""
    squared = jnp.square(jnp.dot(influence, scores, precision="highest")) * (weights.ravel() > 0)
    outer = jnp.dot(scores * weights.ravel(), scores.T, precision="highest")
    return outer, squared.max(axis=0).reshape(weights.shape), squared.max(axis=1)


def _scores(
    log_likelihood: LogLikelihood, params: np.ndarray, influence: np.ndarray, sample: Sample, method: Method
) -> tuple[Array, Array, Array]:
    return _summarise(
        *derivatives(log_likelihood, params, sample, (BY_UNIT,), method), sample.weights, influence
    )


def _unit_scores(
    log_likelihood: LogLikelihood, params: np.ndarray, directions: np.ndarray, sample: Sample
) -> np.ndarray:
    weights = np.ravel(sample.weights)
    return (_along(log_likelihood, params, directions, sample, BY_UNIT) * np.sqrt(weights))[:, weights > 0]


def _total(terms: Iterable[ArrayLike]) -> Any:
    """Partitions may work in float32; their totals are added in float64."""
    return sum(np.asarray(term, np.float64) for term in terms)


@dataclasses.dataclass(frozen=True)
class Partitioned:
    """`partitions` are `Sample`s, as `workers.share` returns them."""

    log_likelihood: LogLikelihood
    partitions: Sequence[Any]
    workers: Workers

    def _each(self, function: Callable[..., Any], *arguments: ArrayLike, **options: Any) -> Iterable[Any]:
        arrays = (np.asarray(value, float) for value in arguments)
        return self.workers.map(partial(function, self.log_likelihood, *arrays, **options), self.partitions)

    def value_and_gradient(self, params: ArrayLike) -> tuple[float, Float[np.ndarray, " parameter"]]:
        values, gradients = zip(*self._each(_value_and_gradient, params), strict=True)
        return float(_total(values)), _total(gradients)

    def information(
        self, params: ArrayLike, method: Method | None = None
    ) -> Float[np.ndarray, "parameter parameter"]:
        """Minus the Hessian. By default its differences are central only where forward ones fall short."""
        rows = self._each(derivatives, params, outputs=(GRADIENT,), method=method or "forward")
        hessian = _total(one[0] for one in rows)
        information = -(hessian + hessian.T) / 2
        if method or not has_float64() or self._is_accurate(np.asarray(params), information):
            return information
        return self.information(params, "central")

    def _is_accurate(self, params: np.ndarray, information: np.ndarray) -> bool:
        values, vectors = np.linalg.eigh(np.nan_to_num(information))
        for value, axis in zip(values[:_CHECKED], vectors.T, strict=False):
            behind, ahead = (
                self.value_and_gradient(params + side * _CENTRAL_STEP * axis)[1] for side in (-1, 1)
            )
            if not abs((behind - ahead) @ axis / (2 * _CENTRAL_STEP) - value) < _AGREEMENT * (value - 1):
                return False
        return True

    def unit_scores(
        self, params: ArrayLike, directions: Float[ArrayLike, "direction parameter"]
    ) -> Float[np.ndarray, "direction unit"]:
        """The slope of each unit's log-likelihood along some directions, times the root of its weight."""
        return np.hstack(list(self._each(_unit_scores, params, directions)))

    def scores(
        self, params: ArrayLike, influence: Float[ArrayLike, "quantity parameter"], method: Method
    ) -> Scores:
        """`influence` turns a unit's score into its effect on each quantity."""
        outer, by_unit, by_quantity = 0.0, [], 0.0
        for found in self._each(_scores, params, influence, method=method):
            outer = outer + found[0].astype(float)
            by_unit.append(found[1])
            by_quantity = np.maximum(by_quantity, found[2])
        return Scores(np.asarray(outer), np.asarray(influence), by_unit, np.asarray(by_quantity))
