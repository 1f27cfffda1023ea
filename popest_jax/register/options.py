"""The options of a register fit, checked before any work is done."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

from popest_jax import files, options, results
from popest_jax.errors import InputError
from popest_jax.files import PathLike
from popest_jax.formulas.parsing import Factor, parse_factor
from popest_jax.inference.subsets import subset_size
from popest_jax.options import check_choice, check_count, check_flag, refuse, repeated
from popest_jax.register.data.steps import People
from popest_jax.register.models.parameters import Structure
from popest_jax.register.report.disclosure import Disclosure
from popest_jax.runtime import platform

CHOSEN_SPEC = "chosen_spec.toml"
BLB_FROM = 50_000
SUBSETS = 20
_REPLICATES = {"blb": 100, "bootstrap": 500}
_TABLE_ENDINGS = (".csv", ".csv.gz", ".parquet")
MAX_SUBSETS = 1000
MAX_STARTS = 1000
# Estimates of all resamples are held together.
_MOST_STORED = 2**27
_SMALLEST_SUBSET = 10

Profile = Mapping[str, Any] | str


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """How to fit. What is None is settled by `for_data`, or does not apply."""

    method: str | None = None
    interval: str | None = None
    subsets: int | None = None
    replicates: int | None = None
    chains: int | None = None
    draws: int | None = None
    starts: int | None = None
    select: str | None = None
    compare: bool | None = None
    precision: str
    seed: int
    level: float

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        """From the keywords of `fit` or `apply`."""
        precision = given["precision"] or ("float32" if platform() == "tpu" else "float64")
        found: dict[str, Any] = {
            "precision": check_choice("--precision", precision, ("float64", "float32")),
            "seed": options.check_seed(given["seed"]),
            "level": options.check_level(given["level"]),
        }
        if "method" not in given:
            return cls(**found)

        def only(names: Sequence[str], reason: str) -> None:
            refuse({f"--{name}": given[name] for name in names}, f"does not apply to {reason}")

        found["method"] = check_choice("--method", given["method"], ("mle", "nuts"))
        found["select"] = check_choice("--select", given["select"], ("auto", "none"))
        found["compare"] = check_flag("--compare", given["compare"])
        if given["starts"] is not None:
            found["starts"] = check_count("--starts", given["starts"], 1, MAX_STARTS)
        if found["method"] == "nuts":
            only(
                ("interval", "subsets", "replicates"),
                "--method nuts, whose intervals come from the posterior",
            )
            chains = options.CHAINS if given["chains"] is None else given["chains"]
            chains, draws = options.check_sampling(
                chains, options.DRAWS if given["draws"] is None else given["draws"]
            )
            return cls(**found, chains=chains, draws=given["draws"] and draws)
        only(("chains", "draws"), "--method mle")
        if given["interval"] is not None:
            interval = found["interval"] = check_choice(
                "--interval", given["interval"], ("blb", "bootstrap", "wald", "none")
            )
            only(
                {"blb": (), "bootstrap": ("subsets",)}.get(interval, ("subsets", "replicates")),
                f"--interval {interval}",
            )
        if given["subsets"] is not None:
            found |= {
                "interval": "blb",
                "subsets": check_count("--subsets", given["subsets"], 1, MAX_SUBSETS),
            }
        if given["replicates"] is not None:
            found["replicates"] = check_count("--replicates", given["replicates"], 2, options.MAX_REPLICATES)
        return cls(**found)

    @property
    def needs_hessian(self) -> bool:
        return self.interval not in ("blb", "none")

    def is_bootstrap_by_default(self, data: People) -> bool:
        return (
            self.method == "mle" and self.interval is self.replicates is None and len(data.counts) < BLB_FROM
        )

    def for_data(self, data: People, structure: Structure | None) -> Self:
        """Without a structure, this only refuses what no model could make possible."""
        people, parameters = int(data.counts.sum()), len(structure.names) if structure else 1
        settled = dataclasses.replace(self, starts=self.starts or (structure and structure.default_starts()))
        if self.method == "nuts":
            return settled
        # Histories that come with counts are few however many animals they stand for.
        interval = self.interval or ("blb" if len(data.counts) >= BLB_FROM else "bootstrap")
        subsets = self.subsets or SUBSETS if interval == "blb" else None
        replicates = self.replicates or _REPLICATES.get(interval)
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
        return dataclasses.replace(settled, interval=interval, subsets=subsets, replicates=replicates)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclasses.dataclass(frozen=True)
class Outputs:
    """What was asked for, and where it goes."""

    breakdowns: Sequence[Factor]
    profiles: Sequence[dict[str, Any]]
    disclosure: Disclosure
    overwrite: bool
    decode: PathLike | None
    leave_out: PathLike | None
    save_model: PathLike | None
    out: PathLike | None

    @classmethod
    def checked(cls, given: Mapping[str, Any], tables: Iterable[str], inputs: Sequence[object]) -> Self:
        """From the keywords of `fit` or `apply`. A file that could not be written is refused now."""
        overwrite = check_flag("--overwrite", given["overwrite"])
        paths = {
            f"--{name}": given.get(name.replace("-", "_")) for name in ("decode", "leave-out", "save-model")
        }
        if given["out"] is None and not any(paths.values()):
            refuse({"--overwrite": overwrite}, "applies only with --out, or another file to write")
        for option in ("--decode", "--leave-out"):
            if paths[option] is not None and not str(paths[option]).lower().endswith(_TABLE_ENDINGS):
                raise InputError(f"{option} {paths[option]} needs the ending .csv, .csv.gz or .parquet.")
        files.check_outputs(paths, overwrite=overwrite, inputs=inputs)
        results.check_folder(given["out"], tables, overwrite=overwrite, inputs=[*inputs, *paths.values()])
        files.check_folder(
            given["out"], [CHOSEN_SPEC] * (given.get("select") == "auto"), overwrite=overwrite, inputs=inputs
        )
        factors = {
            one.label: one for one in (parse_factor(str(text)) for text in repeated(given["breakdown"]))
        }
        disclosure = Disclosure(given["min_cell"], given["round_to"])
        decode, leave_out, save_model = paths.values()
        asked = list(factors.values()), parse_profiles(given["profile"])
        return cls(*asked, disclosure, overwrite, decode, leave_out, save_model, given["out"])

    def to_dict(self) -> dict[str, Any]:
        named = {"breakdown": [factor.label for factor in self.breakdowns], "profile": self.profiles}
        found = {name: value for name, value in (named | vars(self.disclosure)).items() if value}
        return found | {"leave_out": self.leave_out is not None}


def parse_profiles(profile: Profile | Sequence[Profile] | None) -> list[dict[str, Any]]:
    """Each profile as a dict, whether it came as one or as text such as "female=1,age=40"."""
    return [_parse(one) for one in ([profile] if isinstance(profile, Mapping) else repeated(profile))]


def _parse(profile: Profile) -> dict[str, Any]:
    if isinstance(profile, Mapping):
        return {str(name): value for name, value in profile.items()}
    pairs = [part.partition("=") for part in re.split(r",(?=[^,]*=)", str(profile))]
    if not all(name.strip() and value.strip() for name, _, value in pairs):
        raise InputError(f"--profile must look like 'female=1,age=40', not {profile!r}.")
    return {name.strip(): value.strip() for name, _, value in pairs}
