"""Formulas such as `~ sex + bands(age, [36, 61])`: `parsing` reads one, and `design` makes its columns."""
