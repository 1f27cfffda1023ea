"""The recaptures on each occasion, beside what the model expects from the occasions before."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from popest_jax.register.data.captures.histories import NOT_SURVEYED
from popest_jax.register.fitting.decoding import Smoothed
from popest_jax.register.models.base import Model, Params
from popest_jax.register.report.goodness import Row
from popest_jax.register.solvers.packing import pad
from popest_jax.register.solvers.states import forecast
from popest_jax.register.solvers.stretches import Data, only_chunk
from popest_jax.register.solvers.tables import Records, log_emissions, predictors
from popest_jax.runtime import padded_size


@jax.jit
def _chances(
    model: Model, params: Params, data: Data, records: Records
) -> Float[Array, "record state class"]:
    observed = predictors(model, params, only_chunk(data).design, "emission")
    return jnp.exp(observed.at(partial(log_emissions, model), records))


def recaptures(part: Smoothed) -> list[Row]:
    """The observed and expected recaptures in each state, on each occasion."""
    steps, counts, occasions = part.encoded.steps, part.people.counts, len(part.people.times)
    marks, mark = part.people.traits["marks"], steps.seen["mark"]
    fixed = [np.unique(one, return_inverse=True)[1] for name, one in steps.seen.items() if name != "mark"]
    step, _, after = forecast(part.encoded, part.posterior, counts, [mark != NOT_SURVEYED, *fixed])
    rows = []
    for state, name in enumerate(marks):
        fields = {key: one[step] for key, one in steps.seen.items()} | {"mark": np.full(len(step), state)}
        records = Records(part.encoded.observed.of_step[step], {**fields})
        records = jax.tree.map(lambda one: pad(one, padded_size(len(step))), records)
        chances = np.asarray(_chances(part.model, part.params, part.data, records))[: len(step)]
        seen = np.einsum("gsc,gsc->g", after, chances) * (mark[step] != NOT_SURVEYED)
        expected = np.bincount(steps.time[step], seen, occasions)
        observed = np.bincount(steps.time, counts[steps.person] * (mark == state), occasions)
        label = "recaptures" if len(marks) == 1 else f"recaptures in {name}"
        rows += [("event", label, time, observed[time], expected[time]) for time in range(1, occasions)]
    return rows
