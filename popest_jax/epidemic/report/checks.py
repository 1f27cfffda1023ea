"""Does the model fit? Each count beside its prediction from the counts before it."""

import numpy as np
import pandas as pd

from popest_jax.epidemic.data.series import Series
from popest_jax.epidemic.report.findings import Estimation, Paths
from popest_jax.epidemic.report.tables import limits

MISFIT = "The model does not fit this series"

_PLAIN_P = 0.004
# With many intervals even a trifle is significant, so a misfit must be large as well.
_PLAIN_DISPERSION = 2.0
_PLAIN_CORRELATION = 0.3


def check_table(series: Series, replicated: Paths, level: float) -> pd.DataFrame:
    """Each statistic of the data beside its replicates. `p_value` is the share of those at least as large."""
    counts = np.vstack([series.typical, replicated]) * series.reported
    counts = np.nan_to_num(counts)
    statistics = {
        "total": counts.sum(1),
        "largest count": counts.max(1),
        "zeros": (counts[:, series.reported] == 0).sum(1),
    }
    roots = np.sqrt(counts + 3 / 8)  # These tame the skew of small counts.
    residuals = (roots - roots[1:].mean(0)) / np.maximum(roots[1:].std(0), 0.3) + 1e-12

    def lagged(lag: int) -> np.ndarray:
        return (residuals[:, lag:] * residuals[:, :-lag]).sum(1) / (residuals**2).sum(1)

    statistics["dispersion"] = (residuals**2).sum(1) / series.reported.sum()
    statistics["serial correlation"] = (lagged(1) + lagged(2)) / 2
    if series.step == 1 and len(series.counts) >= 21 and (np.diff(series.edges) == 1).all():
        statistics["weekly pattern"] = lagged(7) - (lagged(3) + lagged(4)) / 2
    rows = {
        name: {
            "observed": values[0],
            **limits(values[1:], level, whole=False),
            "p_value": np.mean(values[1:] >= values[0]),
        }
        for name, values in statistics.items()
    }
    return (
        pd.DataFrame.from_dict(rows, orient="index")
        .rename(columns={"estimate": "replicated"})
        .rename_axis("statistic")
    )


def misfit_notes(checks: pd.DataFrame, found: Estimation) -> list[str]:
    """A note for each check that the model plainly fails."""

    def plain(name: str, least: float) -> bool:
        return (
            name in checks.index and checks["p_value"][name] < _PLAIN_P and checks["observed"][name] > least
        )

    notes = []
    if plain("serial correlation", _PLAIN_CORRELATION):
        notes.append(
            f"{MISFIT}: the counts run above and below the curve for long stretches "
            f"(serial correlation {checks['observed']['serial correlation']:.2f}), "
            "so the intervals are too narrow. "
            "Look at the plot, and try "
            + (
                "--change, or --generation-time."
                if found.drifting
                else "--transmission drifting, or --change."
            )
        )
    if plain("dispersion", _PLAIN_DISPERSION * checks["replicated"]["dispersion"]):
        remedy = "Look for outliers." if "cv" in found.estimates else "Use counts with --noise overdispersed."
        ratio = checks["observed"]["dispersion"] / checks["replicated"]["dispersion"]
        notes.append(
            f"{MISFIT}: the counts vary {ratio:.3g} times as much as it allows, "
            f"so the intervals are too narrow. {remedy}"
        )
    if plain("weekly pattern", _PLAIN_CORRELATION) and "weekday_1" not in found.estimates:
        notes.append(
            "The counts follow the days of the week, which the model does not. --weekday allows for that."
        )
    return notes
