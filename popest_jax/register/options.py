"""The options of a register fit, checked before any work is done."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from popest_jax import options
from popest_jax.errors import InputError
from popest_jax.files import PathLike
from popest_jax.inference.subsets import subset_size
from popest_jax.options import check_choice, check_count
from popest_jax.register.data.steps import People
from popest_jax.register.fitting.search import default_starts
from popest_jax.register.models.parameters import Structure
from popest_jax.runtime import platform

BLB_FROM = 50_000
SUBSETS = 20
BLB_REPLICATES = 100
BOOTSTRAP_REPLICATES = 500
MAX_SUBSETS = 1000
MAX_STARTS = 1000
MAX_NUTS_STEPS = 500_000
# Estimates of all resamples are held together.
_MOST_STORED = 2**27
_SMALLEST_SUBSET = 10


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How to fit. What is None is settled by `for_data`, or does not apply."""

    method: str
    interval: str | None
    subsets: int | None
    replicates: int | None
    chains: int | None
    draws: int | None
    starts: int | None
    seed: int
    level: float

    def checked(self) -> "Plan":
        found: dict[str, Any] = {
            "method": check_choice("--method", self.method, ("mle", "nuts")),
            "seed": options.check_seed(self.seed),
            "level": options.check_level(self.level),
        }
        if self.starts is not None:
            found["starts"] = check_count("--starts", self.starts, 1, MAX_STARTS)
        if found["method"] == "nuts":
            self._refuse(
                ("interval", "subsets", "replicates"),
                "--method nuts, whose intervals come from the posterior",
            )
            chains = options.CHAINS if self.chains is None else self.chains
            sampling = options.check_sampling(chains, options.DRAWS if self.draws is None else self.draws)
            return dataclasses.replace(self, **found, chains=sampling[0], draws=sampling[1])
        self._refuse(("chains", "draws"), "--method mle")
        if self.interval is not None:
            found["interval"] = check_choice(
                "--interval", self.interval, ("blb", "bootstrap", "wald", "none")
            )
            unused = {"blb": (), "bootstrap": ("subsets",)}.get(found["interval"], ("subsets", "replicates"))
            self._refuse(unused, f"--interval {found['interval']}")
        if self.subsets is not None:
            found |= {"interval": "blb", "subsets": check_count("--subsets", self.subsets, 1, MAX_SUBSETS)}
        if self.replicates is not None:
            found["replicates"] = check_count("--replicates", self.replicates, 2, options.MAX_REPLICATES)
        return dataclasses.replace(self, **found)

    def _refuse(self, names: Sequence[str], reason: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise InputError(f"--{name} does not apply to {reason}. Leave it out.")

    @property
    def needs_hessian(self) -> bool:
        return self.interval not in ("blb", "none")

    def for_data(self, data: People, structure: Structure) -> "Plan":
        people, steps, parameters = int(data.counts.sum()), int(data.lengths.sum()), len(structure.names)
        plan = dataclasses.replace(self, starts=self.starts or default_starts(structure))
        if self.method == "nuts":
            if steps > MAX_NUTS_STEPS:
                raise InputError(
                    f"--method nuts takes at most {MAX_NUTS_STEPS:,} person-years, and these data have "
                    f"{steps:,}. At this size maximum likelihood gives the same answer: leave the option out."
                )
            return plan
        # Histories that come with counts are few however many animals they stand for.
        interval = self.interval or ("blb" if len(data.counts) >= BLB_FROM else "bootstrap")
        subsets = self.subsets or SUBSETS if interval == "blb" else None
        replicates = self.replicates or {"blb": BLB_REPLICATES, "bootstrap": BOOTSTRAP_REPLICATES}.get(
            interval
        )
        if subsets and subset_size(people, subsets) < _SMALLEST_SUBSET:
            raise InputError(
                f"{people:,} people are too few for {subsets} subsets. Use --interval bootstrap."
            )
        if subsets and subsets * subset_size(people, subsets) > _MOST_STORED:
            raise InputError(
                f"{people:,} animals are too many to draw subsets from. Use --interval bootstrap."
            )
        if (subsets or 1) * (replicates or 0) * parameters > _MOST_STORED:
            most = _MOST_STORED // parameters
            raise InputError(
                f"With {parameters:,} parameters the limit is {most:,} resamples in all. Lower --replicates."
            )
        return dataclasses.replace(plan, interval=interval, subsets=subsets, replicates=replicates)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


def check_precision(precision: str | None) -> str:
    if precision is None:
        return "float32" if platform() == "tpu" else "float64"
    return check_choice("--precision", precision, ("float64", "float32"))


def check_outputs(inputs: Sequence[object], outputs: dict[str, PathLike | None]) -> None:
    """Refuse, before the work, a file that cannot be written or that would replace another of the run."""
    taken = {Path(path).expanduser().resolve() for path in inputs if isinstance(path, str | Path)}
    for option, path in outputs.items():
        if path is None:
            continue
        target = Path(path).expanduser().resolve()
        if target in taken:
            raise InputError(f"{option} {path} would replace another file of this run. Choose another name.")
        taken.add(target)
        if option != "--save-model" and not target.name.lower().endswith((".csv", ".csv.gz", ".parquet")):
            raise InputError(f"{option} {path} needs the ending .csv, .csv.gz or .parquet.")
        nearest = next(parent for parent in target.parents if parent.exists())
        if target.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"{option} {path} cannot be written. Choose another path.")
