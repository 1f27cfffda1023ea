"""The last step under --min-cell and --round-to: take out of a result all that rests on too few people."""

import dataclasses
import itertools
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from popest_jax.register.fitting import probabilities, shrinkage
from popest_jax.register.fitting.fitted import FittedModel
from popest_jax.register.fitting.job import Job
from popest_jax.register.fitting.rare import Cell, Directions, nested_levels, rare_cells, resting_on
from popest_jax.register.report.withholding import Tables, publishable_tables, rough_totals
from popest_jax.register.solvers.partitions import Prepared
from popest_jax.results import Estimate

_OWN_PROBABILITIES = ("probabilities", "profiles")


def publishable(
    job: Job, prepared: Prepared, tables: Tables, fields: Mapping[str, Any]
) -> tuple[Tables, dict[str, Any]]:
    """The tables, and the other `fields` of the `Result`, as they may be published."""
    disclosure, fields = job.outputs.disclosure, dict(fields)
    if not disclosure.is_on:
        return tables, fields
    exact, nested = tables["data_quality"], []
    if disclosure.min_cell:
        rare = rare_cells(prepared, disclosure.min_cell)
        groups = {group for basis in prepared.structure.bases.values() for group in basis.groups}
        if few := {(term[0], str(values[0])) for _, term, values in rare if groups & set(term)}:
            tables, fields = _without_effects(job, prepared, few, tables, fields)
        rare = {cell for cell in rare if not groups & set(cell[1])}
        if rare and (directions := resting_on(prepared, rare)).size:
            tables, fields = _without(job, prepared, directions, rare, tables, fields)
        nested = list(nested_levels(prepared, job.outputs.breakdowns))
    tables = publishable_tables(tables, disclosure, nested)
    tables["data_quality"] = rough_totals(exact, tables, disclosure)

    # The totals stand in the provenance and under the headline as well.
    shown = dict(zip(exact["count"], tables["data_quality"]["count"], strict=True))
    for count, published in shown.items():
        if count != published and count:
            words = "some" if np.isnan(published) else f"about {published:,.0f}"
            fields["read"] = re.sub(rf"(?<![\d,]){count:,}(?= (?!reg|occ))", words, fields.get("read", ""))
    origin = dict(fields["provenance"])
    for key in ("input", "fitted_to"):
        if origin.get(key):
            origin[key] = {**origin[key], "rows": None}
    fitted = dataclasses.replace(fields["fitted"], provenance=fields["fitted"].provenance | origin)
    return tables, fields | {
        "provenance": origin,
        "fitted": fitted,
        "notes": [*fields["notes"], *disclosure.note()],
    }


def _without(
    job: Job,
    prepared: Prepared,
    directions: Directions,
    rare: set[Cell],
    tables: Tables,
    fields: dict[str, Any],
) -> tuple[Tables, dict[str, Any]]:
    """The model forgets where it lies along these directions, as if the data had not determined them."""
    model: FittedModel = fields["fitted"]
    structure, keep = model.structure, np.eye(len(directions)) - directions @ directions.T
    moved = np.abs(structure.to_user @ directions).max(axis=1) > 1e-6 * np.abs(structure.to_user).max(axis=1)
    withheld = set(itertools.compress(structure.names, moved))
    flat = model.flat @ keep
    _, lengths, flat = np.linalg.svd(flat, full_matrices=False)
    flat = flat[lengths > 0.1]

    def forgetful(reach: float) -> FittedModel:
        open_ = np.vstack([flat, reach * directions.T])
        return dataclasses.replace(model, params=model.params @ keep, draws=model.draws @ keep, flat=open_)

    # A long reach empties even a probability that is too near 0 or 1 for a short one to move.
    outputs = job.outputs
    tables = tables | probabilities.tables(
        forgetful(500), prepared.examples, outputs.profiles, job.options.level
    )
    # Other models' probabilities rest on the same few.
    tables = {name: one for name, one in tables.items() if "profile" not in one or name in _OWN_PROBABILITIES}
    words = [*withheld, *(label for _, term, _ in rare for label in term)]
    notes = [note for note in fields["notes"] if not any(word in note for word in words)]
    notes.append(
        f"Coefficients and probabilities that rest on fewer than {outputs.disclosure.min_cell} people or "
        "yearly events are withheld, with the notes about them, and a saved model leaves them undetermined. "
        "Merge rare levels to get them back."
    )
    return tables, fields | {
        "fitted": forgetful(1),
        "notes": notes,
        "estimates": {
            name: Estimate(None) if name in withheld else one for name, one in fields["estimates"].items()
        },
        "posterior": {
            name: draws for name, draws in fields.get("posterior", {}).items() if name not in withheld
        },
    }


def _without_effects(
    job: Job, prepared: Prepared, few: set[tuple[str, str]], tables: Tables, fields: dict[str, Any]
) -> tuple[Tables, dict[str, Any]]:
    """These levels of a (1 | x) become ones that the model never met.

    Shrunk effects add up to zero, which would give the missing ones away. So the others are centred again,
    and the intercept takes up the difference.
    """
    model: FittedModel = fields["fitted"]
    structure, effects, kept = model.structure, {}, {}
    shift = np.zeros(len(model.params) + 1)
    for (name, group), values in structure.effects.items():
        kept[group] = np.array([(group, level) not in few for level in structure.bases[name].groups[group]])
        mean = (
            values[kept[group]].sum(axis=0)
            / max(kept[group].sum(), 1)
            * (structure.bases[name].columns[0] == ())
        )
        effects[name, group] = np.where(kept[group].reshape(-1, *[1] * (values.ndim - 1)), values - mean, 0.0)
        shift[structure.positions[name][0]] += mean
    shift, structure = shift[:-1], dataclasses.replace(structure, effects=effects)
    shrunk = [
        one._replace(covariance=np.where(kept[one.group][:, None, None], one.covariance, one.spread))
        for one in model.shrunk
    ]
    model = dataclasses.replace(
        model, structure=structure, params=model.params + shift, draws=model.draws + shift, shrunk=shrunk
    )
    estimates = dict(fields["estimates"])
    for name, by in zip(structure.names, structure.to_user @ shift, strict=True):
        if by and (one := estimates.get(name)):
            moved = {
                key: getattr(one, key) + by
                for key in ("estimate", "lower", "upper")
                if getattr(one, key) is not None
            }
            estimates[name] = dataclasses.replace(one, **moved)
    level = job.options.level
    tables = tables | probabilities.tables(model, prepared.examples, job.outputs.profiles, level)
    for name, table in shrinkage.effects_table(model, level).items():
        is_few = [
            (f"(1 | {covariate})", one) in few for covariate, one in table[["covariate", "level"]].to_numpy()
        ]
        table.loc[is_few, ["estimate", "lower", "upper"]] = np.nan
        tables[name] = table
    return tables, fields | {"fitted": model, "estimates": estimates}
