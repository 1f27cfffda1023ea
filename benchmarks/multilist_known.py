"""Estimates for the public data sets whose true total is known: `python -m benchmarks.multilist_known`."""

from typing import Any

import pandas as pd

from benchmarks.harness import data_file
from popest_jax import EstimationError, multilist
from popest_jax.results.text import render_table

TOTALS = {"golf_tees": 250, "taxicabs": 420, "cottontail": 135}
MODELS: dict[str, dict[str, Any]] = {
    "independent lists": {"model": "loglinear", "select": "none"},
    "Darroch": {"model": "loglinear", "heterogeneity": "darroch"},
    "Chao": {"model": "loglinear", "heterogeneity": "chao"},
    "log-linear, AIC": {"model": "loglinear", "interval": "none"},
    "chain, AIC": {"interval": "none"},
}
# The taxicabs' public copies differ in their histories.
LEFT_OUT = {("taxicabs", "log-linear, AIC"), ("taxicabs", "chain, AIC")}


def main() -> None:
    rows = []
    for name, truth in TOTALS.items():
        for label, options in MODELS.items():
            if (name, label) in LEFT_OUT:
                continue
            try:
                size = multilist.fit(data_file(f"multilist/{name}.csv"), diagnostics=False, **options)
                found = size.estimates["N"].to_dict()
            except EstimationError:
                found = {}
            rows.append({"data": name, "truth": truth, "model": label} | found)
    print(render_table(pd.DataFrame(rows)))


if __name__ == "__main__":
    main()
