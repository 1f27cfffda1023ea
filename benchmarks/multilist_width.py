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


def _with_gaps(population: int, regions: int) -> pd.DataFrame:
    """People with a region, a year, a sex and an age, some of which the second list leaves empty."""
    people, generator = _people(4, population, 0.3), np.random.default_rng(0)
    levels = {"region": regions, "year": 3, "sex": 2, "age": 60}
    values = pd.DataFrame(
        {name: generator.integers(count, size=len(people)) for name, count in levels.items()}
    )
    return people.join(values.mask(generator.random(values.shape) < 0.01 + 0.1 * people[["L1"]].to_numpy()))


def small_table(folder: Path) -> list[object]:
    return fit_arguments(folder, _people(3, 400, 0.3))


def pool_of_10_strata(folder: Path) -> list[object]:
    return fit_arguments(folder, _strata(10, 10, 300), "--by", "region", "--pool")


def dense_17_lists(folder: Path) -> list[object]:
    return fit_arguments(folder, _people(17, 3000, 0.15))


def unknown_covariates_of_500_people(folder: Path) -> list[object]:
    return fit_arguments(folder, _with_gaps(700, 5), "--covariates", "~ sex + age")


def unknown_covariates_of_100000_people(folder: Path) -> list[object]:
    return fit_arguments(folder, _with_gaps(130_000, 5), "--covariates", "~ sex + age")


def unknown_strata_with_subtotals(folder: Path) -> list[object]:
    return fit_arguments(folder, _with_gaps(130_000, 50), "--by", "region", "--by", "year", "--unused", "sex")


def pool_with_a_covariate_and_a_report(folder: Path) -> list[object]:
    options = "--by", "region", "--pool", "--covariates", "~ sex", "--out", folder / "out"
    return fit_arguments(folder, _with_gaps(30_000, 100), *options)


def classes_on_4_lists(folder: Path) -> list[object]:
    return ["fit", data_file("multilist/diabetes.csv"), "--classes", 5]


def absorbing_auto_and_ordered(folder: Path) -> list[object]:
    data = multilist.simulate(2000, absorbing="D", ordered="A,B").data
    return fit_arguments(folder, data, "--absorbing", "auto", "--ordered", "A,B")


def bootstrap_of_classes(folder: Path) -> list[object]:
    data = multilist.simulate(1000, class_factor=[0.5, 2]).data
    return fit_arguments(folder, data, "--classes", 2, "--replicates", 1000)


def nuts(folder: Path) -> list[object]:
    return ["fit", data_file("multilist/uk6.csv"), "--term", "LA:NG", "--method", "nuts"]


def search_of_12_lists(folder: Path) -> list[object]:
    return fit_arguments(folder, _people(12, 5000, 0.1), "--select", "accelerated", "--interval", "profile")


def search_of_17_lists(folder: Path) -> list[object]:
    return ["fit", data_file("multilist/cottontail.csv"), "--select", "accelerated", "--interval", "profile"]


CASES = (
    small_table,
    six_lists_with_report,
    million_people,
    profiles_of_500_groups,
    default_on_5000_strata,
    pool_of_10_strata,
    pool_of_500_strata,
    pool_with_a_covariate_and_a_report,
    unknown_strata_with_subtotals,
    default_on_17_lists,
    dense_17_lists,
    covariate_of_100000_people,
    unknown_covariates_of_500_people,
    unknown_covariates_of_100000_people,
    classes_on_4_lists,
    classes_on_40_lists,
    absorbing_auto_and_ordered,
    bootstrap_of_classes,
    nuts,
    search_of_12_lists,
    search_of_17_lists,
)
