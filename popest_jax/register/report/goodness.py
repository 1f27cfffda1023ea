"""The table of observed and expected counts."""

import numpy as np
import pandas as pd

# What is counted, its name, the time, and the observed and expected counts.
Row = tuple[str, str, int, float, float]


def goodness_table(rows: list[Row], times: range) -> pd.DataFrame:
    """Add up the parts' rows. The residual takes a count as Poisson, so a common one's is too small."""
    frame = pd.DataFrame(rows, columns=["kind", "name", "time", "observed", "expected"])
    frame = frame.groupby(["time", "kind", "name"], sort=False, as_index=False).sum()
    frame = frame[(frame["expected"] > 1e-9) | (frame["observed"] > 0)].sort_values("time", kind="stable")
    residual = (frame["observed"] - frame["expected"]) / np.sqrt(frame["expected"].clip(lower=1e-9))
    frame = frame.astype({"observed": int})
    return frame.assign(time=frame["time"] + times[0], residual=residual).reset_index(drop=True)
