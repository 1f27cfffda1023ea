"""Coverage of survival and abundance: `python -m benchmarks.captures_study [RUNS [SCENARIO ...]]`.

A population of about 300, whose residents survive with probability 0.8, is surveyed eight times and fitted
with the constant model and Wald intervals. The simulator shares no code with the likelihood.
"""

import sys
from typing import NamedTuple

import numpy as np
import pandas as pd

from popest_jax import register
from popest_jax.results.text import render_table

SURVIVAL, OCCASIONS, SIZE = 0.8, 8, 300


class Scenario(NamedTuple):
    """`aware` is the detection of an animal caught last time. `party` animals share every fate."""

    detection: float = 0.45
    aware: float = 0.45
    transients: int = 0
    party: int = 1


SCENARIOS = {
    "sound": Scenario(),
    "transients": Scenario(transients=65),
    "trap-happy": Scenario(0.3, 0.7),
    "trap-shy": Scenario(0.6, 0.3),
    "both": Scenario(0.3, 0.7, 65),
    "pairs": Scenario(party=2),
}


def simulate(scenario: Scenario, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """The histories, and the number of animals present on each occasion."""
    rng, size = np.random.default_rng(seed), SIZE // scenario.party
    arrivals = np.array([size, *[round(size * (1 - SURVIVAL))] * (OCCASIONS - 1)])
    entry = np.repeat(np.arange(OCCASIONS), arrivals)
    is_transient = np.zeros(len(entry), bool)
    passing = scenario.transients  # So many are present on each occasion, and on that one only.
    entry = np.append(entry, np.repeat(np.arange(OCCASIONS), passing))
    is_transient = np.append(is_transient, np.ones(passing * OCCASIONS, bool))
    alive, caught, present = np.zeros(len(entry), bool), np.zeros((OCCASIONS + 1, len(entry)), bool), []
    for time in range(OCCASIONS):
        alive = (entry == time) | (alive & ~is_transient & (rng.random(len(entry)) < SURVIVAL))
        chance = np.where(caught[time], scenario.aware, scenario.detection)
        caught[time + 1] = alive & (rng.random(len(entry)) < chance)
        present.append(scenario.party * alive.sum())
    histories = ["".join(row) for row in np.where(caught[1:].T, "1", "0") if "1" in row]
    return pd.DataFrame({"ch": histories * scenario.party}), np.array(present)


def one_run(scenario: Scenario, seed: int) -> dict[str, float]:
    data, present = simulate(scenario, seed)
    result = register.fit(data, {"model": "cjs"}, interval="wald")
    tables = result.tables
    asked = tables["probabilities"].iloc[0][["estimate", "lower", "upper"]].to_numpy(float)
    final = (
        tables["corrections"].iloc[-1].filter(like="survival").to_numpy(float)
        if "corrections" in tables
        else asked
    )
    counts = tables.get("corrected_abundance", tables["abundance"])
    truth = present[counts["time"] - 1]
    return {
        "transience": "transience" in result.details["failures"],
        "trap_dependence": "trap dependence" in result.details["failures"],
        "c_hat": result.details["c_hat"],
        "as_asked": asked[0],
        "covers": asked[1] <= SURVIVAL <= asked[2],
        "corrected": final[0],
        "corrected_covers": final[1] <= SURVIVAL <= final[2],
        "abundance_covers": (
            (counts["abundance_lower"] <= truth) & (truth <= counts["abundance_upper"])
        ).mean(),
    }


def main(runs: int, names: list[str]) -> None:
    rows = {
        name: pd.DataFrame(one_run(SCENARIOS[name], seed) for seed in range(runs)).mean() for name in names
    }
    print(render_table(pd.DataFrame(rows).T.reset_index(names="scenario")))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200, sys.argv[2:] or list(SCENARIOS))
