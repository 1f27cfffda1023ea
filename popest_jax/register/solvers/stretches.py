"""The fast path to the likelihood of any model.

Most years leave no doubt about a person's state. Given the class, those years cut a history into independent
pieces, so its log-likelihood is a sum of entries from three tables: moves between known states, what a known
state emits, and the *stretches* of doubt in between. The model is evaluated once for each distinct record,
and the forward recursion runs only over the distinct stretches, which lie end to end in lanes.
"""

from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float, Int

from popest_jax.register.models.base import LOG_ZERO, Logits, Model, Params, Record, log, total
from popest_jax.register.solvers.recursion import Emissions, Lanes, Moves, stretch_totals
from popest_jax.register.solvers.tables import Design, Records, log_emissions, move_matrix, predictors, take

_FEW_CHUNKS = 4


class Terms(NamedTuple):
    """Each adds `times` the log-probability in a `cell` to a `person`."""

    person: Int[ArrayLike, " term"]
    cell: Int[ArrayLike, " term"]
    times: Int[ArrayLike, " term"]


class Tables(NamedTuple):
    """The model at given parameters. Most steps are `usual`: known to be in state 0, and need no other."""

    moves: Moves
    usual: Float[Array, "record class"]
    others: Float[Array, "record state class"]
    log_shares: Float[Array, " class"]

    @property
    def emissions(self) -> Emissions:
        """First a row for each state that can end a stretch, whose own emission is a term apart."""
        count = self.others.shape[1]
        endings = jnp.broadcast_to(jnp.eye(count)[..., None], (count, *self.others.shape[1:]))
        return jnp.concatenate([endings, jnp.exp(self.others)])


class Data(NamedTuple):
    """People as the fast likelihood reads them, in chunks along the first axis of every array.

    Attributes:
        weights: each person's count, and zero for padding.
        terms: those from the known moves, the usual emissions, the other known emissions and the stretches.
        records: the distinct records of the moves, the usual emissions and the others.
    """

    weights: Float[ArrayLike, "*chunk person"]
    terms: tuple[Terms, ...]
    lanes: Lanes
    records: tuple[Records, ...]
    design: Design

    def log_likelihood(self, model: Model, params: Params, weights: ArrayLike | None) -> Float[Array, ""]:
        """What `model.log_likelihood` returns."""
        data = jax.tree.map(jnp.asarray, self if weights is None else self._replace(weights=weights))

        def of_chunk(chunk: Data) -> Array:
            tables = tables_of(model, params, chunk)
            stretches = stretch_totals(tables.moves, tables.emissions, chunk.lanes)
            return jnp.sum(chunk.weights * log_total(by_class(tables, stretches, chunk)))

        if len(data.weights) == 1:
            return of_chunk(only_chunk(data))
        # Recomputing each chunk on the way back keeps the memory of a gradient to that of one chunk.
        return jax.lax.map(jax.remat(of_chunk) if len(data.weights) > _FEW_CHUNKS else of_chunk, data).sum()  # pyright: ignore[reportPrivateImportUsage]


def weighted_log_likelihood(params: Params, bundle: tuple[Model, Data], weights: Array) -> Array:
    """The form that the inference core takes."""
    return bundle[0].log_likelihood(params, bundle[1], weights)


def only_chunk(data: Data) -> Data:
    """Data of one chunk, without that axis."""
    return jax.tree.map(lambda leaf: leaf[0], data)


def tables_of(model: Model, params: Params, chunk: Data) -> Tables:
    """The model's probabilities for each distinct record of a chunk."""
    moving, observed = (predictors(model, params, chunk.design, of) for of in ("transition", "emission"))

    def in_state_0(logit: Logits, seen: Record) -> Array:
        return jnp.broadcast_to(model.emission(logit, seen).get(0, LOG_ZERO), len(model.classes))

    return Tables(
        moving.at(partial(move_matrix, model), chunk.records[0]),
        observed.at(in_state_0, chunk.records[1]),
        observed.at(partial(log_emissions, model), chunk.records[2]),
        model.log_shares(moving.constant),
    )


def by_class(
    tables: Tables, stretches: Float[Array, "stretch class"], chunk: Data
) -> Float[Array, "person class"]:
    """The joint log-probability of each person's history and class."""
    # With a continuous covariate, most cells of the moves serve no term.
    is_sparse = tables.moves.size > jnp.size(chunk.terms[0].cell) * tables.moves.shape[-1]
    joint, moves = tables.log_shares, tables.moves if is_sparse else log(tables.moves)
    for place, table in enumerate((moves, tables.usual, tables.others, stretches)):
        person, cell, times = map(jnp.asarray, chunk.terms[place])
        values = take(table.reshape(-1, table.shape[-1]), cell)
        values = (log(values) if is_sparse and place == 0 else values) * times[:, None]
        joint += jax.ops.segment_sum(values, person, jnp.size(chunk.weights), mode="promise_in_bounds")
    return joint


def log_total(logs: Float[Array, "person class"]) -> Float[Array, " person"]:
    """`logsumexp` over the classes, in a form that is several times faster when they are few."""
    if logs.shape[1] == 1:
        return logs[:, 0]
    largest = reduce(jnp.maximum, jax.lax.stop_gradient(logs).T)
    return largest + jnp.log(total(jnp.exp(logs - largest[:, None])))
