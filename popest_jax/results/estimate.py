"""One estimated quantity, and numbers in words."""

import dataclasses
import math


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One quantity.

    Attributes:
        estimate: the point estimate; after sampling, the median.
        lower: with `upper`, the interval's limits. One that does not exist is None or infinite.
        mean: with `ess` (the bulk effective sample size) and `r_hat`, given after sampling.
    """

    estimate: float | None
    lower: float | None = None
    upper: float | None = None
    standard_error: float | None = None
    mean: float | None = None
    ess: float | None = None
    r_hat: float | None = None

    def to_dict(self) -> dict[str, float | None]:
        """The estimate, its limits, and whichever other fields are set."""
        always = ("estimate", "lower", "upper")
        return {name: value for name, value in vars(self).items() if name in always or value is not None}


def format_number(value: float | None) -> str:
    """About four significant digits, but never fewer than the whole part."""
    if value is None or math.isnan(value):
        return "-"
    if math.isinf(value):
        return "unbounded"
    if 1000 <= abs(value) < 1e15:
        return f"{value:,.0f}"
    return f"{value + 0.0:.4g}"


def describe(estimate: Estimate, level: float) -> str:
    """An estimate with its interval, for a headline."""
    point = format_number(estimate.estimate)
    if estimate.lower is None and estimate.upper is None:
        return point
    lower, upper = format_number(estimate.lower), format_number(estimate.upper)
    bounded = estimate.upper is not None and math.isfinite(estimate.upper)
    span = f"{lower} to {upper}" if bounded else f"from {lower}, with no upper limit"
    return f"{point} ({100 * level:g}% interval {span})"
