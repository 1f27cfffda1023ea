"""The hidden Markov likelihood that register, CJS and multistate models share.

Most years leave no doubt about a person's state. Given the class, those years cut a history into independent
pieces, so its log-likelihood is a sum of entries from three tables: `moves` between known states, what a
known state `shows`, and the *stretches* of doubt in between. The forward recursion runs only over the
distinct stretches, which lie end to end in lanes.
"""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from popest_jax.register.solvers.recursion import LOG_ZERO, Lanes, dot, stretch_totals, take

# The first two cells of `moves` and `shows`. Padding is all zeros, and so points at a harmless cell.
CERTAIN, IMPOSSIBLE = 0, 1
_FEW_CHUNKS = 4

Params = Float[Array, " parameter"]


class Terms(NamedTuple):
    """Each adds `times` the log-probability in a `cell` to a `person`."""

    person: Int[Array, " term"]
    cell: Int[Array, " term"]
    times: Float[Array, " term"]


class Symbols(NamedTuple):
    """The distinct steps of the stretches. In a stretch's first step, row 0 stands for the known state."""

    move: Int[Array, "symbol state state"]
    show: Int[Array, "symbol state"]


class SplitMatrix(NamedTuple):
    """A long design matrix made small: the distinct rows of its 0/1 columns, and the other `columns`."""

    indicators: Float[Array, "distinct column"]
    row: Int[Array, "profile 1"]
    numbers: Float[Array, "profile number"]
    columns: Int[Array, " number"]


DesignMatrix = Float[Array, "*profile column"] | SplitMatrix


def linear(matrix: DesignMatrix, coefficients: Float[Array, "column ..."]) -> Array:
    """A formula's linear predictor: the axes of the profiles, then those of its outputs."""
    if not isinstance(matrix, SplitMatrix):
        return dot(matrix, coefficients)
    of_numbers = coefficients[matrix.columns[: matrix.numbers.shape[1]]]
    return take(dot(matrix.indicators, coefficients), matrix.row[:, 0]) + dot(matrix.numbers, of_numbers)


class Data(NamedTuple):
    """People as the likelihood reads them, in chunks along the first axis of every array.

    `weights` holds each person's count, and zero for padding. `design` is the model's own.
    """

    weights: Float[Array, "*chunk person"]
    moves: Terms
    shows: Terms
    stretches: Terms
    lanes: Lanes
    symbols: Symbols
    design: Any


class Tables(NamedTuple):
    """Log-probabilities at given parameters."""

    moves: Float[Array, " move"]
    shows: Float[Array, "show class"]
    classes: Float[Array, " class"]


class Model(eqx.Module):
    """`positions` says where in the flat parameter vector each coefficient lies; -1 stands for zero."""

    positions: dict[str, Int[Array, "..."]]

    @abc.abstractmethod
    def moves(self, params: Params, design: Any) -> Float[Array, " move"]:
        """Log-probabilities of transitions, without the two fixed cells."""

    @abc.abstractmethod
    def shows(self, params: Params, design: Any) -> Float[Array, "show class"]:
        """Log-probabilities of observations, without the two fixed cells."""

    def coefficients(self, params: Params, name: str) -> Array:
        return jnp.append(params, 0.0)[self.positions[name]]

    def predictor(self, params: Params, name: str, matrix: DesignMatrix) -> Array:
        return linear(matrix, self.coefficients(params, name))

    def tables(self, params: Params, design: Any) -> Tables:
        moves, shows = self.moves(params, design), self.shows(params, design)
        fixed = jnp.array([0.0, LOG_ZERO], moves.dtype)
        shows = jnp.concatenate([jnp.broadcast_to(fixed[:, None], (2, shows.shape[1])), shows])
        classes = jax.nn.log_softmax(self.coefficients(params, "classes"))
        return Tables(jnp.concatenate([fixed, moves]), shows, classes)

    def log_likelihood(
        self,
        params: Float[ArrayLike, " parameter"],
        data: Data,
        weights: Float[ArrayLike, "chunk person"] | None = None,
    ) -> Float[Array, ""]:
        """The log-likelihood, as a pure function. `weights` replaces `data.weights`, as a bootstrap needs."""
        point = jnp.asarray(params, float)
        data = jax.tree.map(jnp.asarray, data if weights is None else data._replace(weights=weights))

        def of_chunk(chunk: Data) -> Array:
            tables = self.tables(point, chunk.design)
            stretches = stretch_totals(log_matrices(tables, chunk.symbols), chunk.lanes)
            return jnp.sum(chunk.weights * jax.nn.logsumexp(by_class(tables, stretches, chunk), axis=1))

        if len(data.weights) == 1:
            return of_chunk(only_chunk(data))
        # Recomputing each chunk on the way back keeps the memory of a gradient to that of one chunk.
        return jax.lax.map(
            jax.checkpoint(of_chunk) if len(data.weights) > _FEW_CHUNKS else of_chunk, data
        ).sum()  # pyright: ignore[reportPrivateImportUsage]


def weighted_log_likelihood(params: Params, bundle: tuple[Model, Data], weights: Array) -> Array:
    """The form that the inference core takes."""
    return bundle[0].log_likelihood(params, bundle[1], weights)


def only_chunk(data: Data) -> Data:
    return jax.tree.map(lambda leaf: leaf[0], data)


def log_matrices(tables: Tables, symbols: Symbols) -> Float[Array, "symbol class state state"]:
    """The log-probability of each move together with what its new state shows."""
    return (
        take(tables.moves, symbols.move)[:, None]
        + take(tables.shows, symbols.show).swapaxes(1, 2)[:, :, None]
    )


def by_class(
    tables: Tables, stretches: Float[Array, "stretch class"], data: Data
) -> Float[Array, "person class"]:
    """The joint log-probability of each person's history and class."""

    def total(table: Array, terms: Terms) -> Array:
        values = take(table, terms.cell) * terms.times[:, None]
        return jax.ops.segment_sum(values, terms.person, len(data.weights), mode="promise_in_bounds")

    known = total(tables.moves[:, None], data.moves) + total(tables.shows, data.shows)
    return tables.classes + known + total(stretches, data.stretches)
