"""The limits that --min-cell and --round-to set. `withholding` applies them to a result's tables."""

import dataclasses

import numpy as np
import pandas as pd

from popest_jax.options import check_count


@dataclasses.dataclass(frozen=True)
class Disclosure:
    """Counts between zero and `min_cell` are withheld, and the rest rounded to a multiple of `round_to`."""

    min_cell: int | None = None
    round_to: int | None = None

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if value is not None:
                object.__setattr__(self, name, check_count(f"--{name.replace('_', '-')}", value, 1, 10**6))

    @property
    def is_on(self) -> bool:
        return self.min_cell is not None or self.round_to is not None

    def is_small(self, counts: pd.Series) -> pd.Series:
        return (counts > 1e-9) & (counts < (self.min_cell or 0))

    def publish(
        self, counts: pd.Series, withheld: pd.Series | None = None, rounded: bool = True
    ) -> pd.Series:
        withheld = self.is_small(counts) if withheld is None else withheld
        if rounded and self.round_to is not None:
            counts = (np.floor(counts / self.round_to + 0.5) * self.round_to).astype(counts.dtype)
        return counts.mask(withheld) if withheld.any() else counts

    def spell(self, count: int) -> str:
        """A count as a note may give it."""
        published = self.publish(pd.Series([count])).iloc[0]
        return (
            f"fewer than {self.min_cell}"
            if np.isnan(published)
            else f"{'about ' * bool(self.round_to)}{published:,.0f}"
        )

    def note(self) -> list[str]:
        """What was done to the counts, in sentences for the result."""
        withheld = f"Counts below {self.min_cell} are withheld, with any that would give them away."
        rounded = f"Counts are rounded to multiples of {self.round_to}, and shares follow from those."
        return [withheld] * bool(self.min_cell) + [rounded] * bool(self.round_to)
