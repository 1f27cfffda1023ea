"""The multi-list part of `popest demo`."""

import pandas as pd

from popest_jax.multilist.api import fit
from popest_jax.multilist.simulate import simulate
from popest_jax.results import Result

_RATES = {"hospital": 0.6, "clinic": 0.5, "charity": 0.4, "death": 0.5}
_STORY = (
    "1,000 people, and four incomplete lists. One is a death register: nobody joins a list after it.\n"
    "The chain models that; a log-linear model of independent lists does not."
)


def run(seed: int) -> tuple[str, Result, pd.DataFrame]:
    """The story, the chain's result, and both models' estimates beside the truth."""
    simulation = simulate(1000, rate=_RATES, absorbing="death", seed=seed)
    chain = fit(simulation.data, absorbing="death", seed=seed)
    loglinear = fit(simulation.data, model="loglinear", select="none", diagnostics=False)
    sizes = {"N, chain": chain.estimates["N"], "N, log-linear": loglinear.estimates["N"]}
    rows = [
        (name, simulation.truth["N"], size.estimate, size.lower, size.upper) for name, size in sizes.items()
    ]
    return _STORY, chain, pd.DataFrame(rows, columns=["quantity", "truth", "estimate", "lower", "upper"])
