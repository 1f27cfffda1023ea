"""Numbers as people write them, under either decimal mark."""

import re

import numpy as np
import pandas as pd
from jaxtyping import Float

MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "nat", ".")

_SPACES = " '\u2019\u00a0\u202f\u2009"
_NARROW = {code + 0xFEE0: code for code in range(0x21, 0x7F)} | {0x2212: ord("-")}


def narrowed(spellings: pd.Index) -> pd.Index:
    """With the full-width digits and signs of East Asian keyboards, and the minus sign, as ASCII."""
    return spellings if spellings.str.isascii().all() else spellings.str.translate(_NARROW)


def parse_numbers(spellings: pd.Index, decimal: str) -> Float[np.ndarray, " spelling"]:
    """The value of each spelling under one decimal mark, or NaN where it is not a finite number."""
    group = f"[{',' if decimal == '.' else '.'}{_SPACES}]"
    mark = re.escape(decimal)
    # Groups of two before the last are the Indian lakh and crore.
    whole = rf"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{group}[0-9]{{3}})+|[1-9][0-9]?(?:,[0-9]{{2}})+,[0-9]{{3}})"
    pattern = rf"[-+]?(?:{whole}(?:{mark}[0-9]*)?|{mark}[0-9]+)(?:[eE][-+]?[0-9]+)?"
    text = pd.Series(narrowed(spellings.astype("str")))
    plain = text.where(text.str.fullmatch(pattern)).str.replace(group, "", regex=True)
    plain = plain.str.replace(decimal, ".")
    values = plain.where(plain.str.count(r"\.") < 2).astype(float).to_numpy()
    return np.where(np.isfinite(values), values, np.nan)


def parse_ranges(
    spellings: pd.Index,
) -> tuple[Float[np.ndarray, " spelling"], Float[np.ndarray, " spelling"]]:
    """The limits of each suppressed count, such as `<5`, `<=4` or `1-4`, and NaN for any other spelling."""
    pattern = r"^(?:(?P<below><)|<=|\u2264|(?P<low>[0-9]+)\s*(?:-|\u2013|to))\s*(?P<high>[0-9]+)$"
    parts = pd.Series(narrowed(spellings.astype("str")), dtype=object).str.extract(pattern)
    low = parts["low"].astype(float).fillna(0).to_numpy()
    high = (parts["high"].astype(float) - parts["below"].notna()).to_numpy()
    return np.where(low <= high, low, np.nan), np.where(low <= high, high, np.nan)
