"""The multi-list cases of `benchmarks.width`. Each writes its input, and gives the command's arguments."""

from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.harness import data_file, fit_arguments
from popest_jax import multilist


def _people(n_lists: int, population: int, share: float, seed: int = 0) -> pd.DataFrame:
    """One row per person seen. The first list leads people to the second."""
    generator = np.random.default_rng(seed)
    on = generator.random((population, n_lists)) < share * generator.uniform(0.5, 1.5, n_lists)
    on[:, 1] |= on[:, 0] & (generator.random(population) < 0.2)
    return pd.DataFrame(on[on.any(axis=1)].astype(np.int8)).add_prefix("L")


def six_lists_with_report(folder: Path) -> list[object]:
    return ["fit", data_file("multilist/uk6.csv"), "--out", folder / "out"]


def million_people(folder: Path) -> list[object]:
    return fit_arguments(folder, _people(5, 1_300_000, 0.25))


def _strata(count: int, smallest: int, largest: int) -> pd.DataFrame:
    sizes = np.geomspace(smallest, largest, count).astype(int)
    parts = (_people(4, size, 0.3, seed).value_counts().reset_index() for seed, size in enumerate(sizes))
    return pd.concat(part.assign(region=f"r{number}") for number, part in enumerate(parts))


def profiles_of_500_groups(folder: Path) -> list[object]:
    return fit_arguments(folder, _strata(500, 150, 20_000), "--by", "region", "--select", "none")


def default_on_5000_strata(folder: Path) -> list[object]:
    return fit_arguments(folder, _strata(5000, 150, 2000), "--by", "region")


def pool_of_500_strata(folder: Path) -> list[object]:
    return fit_arguments(folder, _strata(500, 10, 2000), "--by", "region", "--pool")


def default_on_17_lists(folder: Path) -> list[object]:
    return ["fit", data_file("multilist/cottontail.csv")]


def covariate_of_100000_people(folder: Path) -> list[object]:
    people = _people(4, 130_000, 0.3)
    age = np.random.default_rng(0).normal(40 + 3 * people.sum(axis=1), 12)
    return fit_arguments(folder, people.assign(age=age), "--covariates", "~ age")


def classes_on_40_lists(folder: Path) -> list[object]:
    data = pd.concat([_people(40, 1500, 0.01), _people(40, 300, 0.06, seed=1)])
    return fit_arguments(folder, data, "--classes", 5)


def absorbing_auto_and_ordered(folder: Path) -> list[object]:
    data = multilist.simulate(2000, absorbing="D", ordered="A,B").data
    return fit_arguments(folder, data, "--absorbing", "auto", "--ordered", "A,B")


def bootstrap_of_classes(folder: Path) -> list[object]:
    data = multilist.simulate(1000, class_factor=[0.5, 2]).data
    return fit_arguments(folder, data, "--classes", 2, "--replicates", 1000)


def nuts(folder: Path) -> list[object]:
    return ["fit", data_file("multilist/uk6.csv"), "--term", "LA:NG", "--method", "nuts"]


def search_of_12_lists(folder: Path) -> list[object]:
    return fit_arguments(folder, _people(12, 5000, 0.1), "--interval", "profile")


def search_of_17_lists(folder: Path) -> list[object]:
    return ["fit", data_file("multilist/cottontail.csv"), "--interval", "profile"]


CASES = (
    six_lists_with_report,
    million_people,
    profiles_of_500_groups,
    default_on_5000_strata,
    pool_of_500_strata,
    default_on_17_lists,
    covariate_of_100000_people,
    classes_on_40_lists,
    absorbing_auto_and_ordered,
    bootstrap_of_classes,
    nuts,
    search_of_12_lists,
    search_of_17_lists,
)
