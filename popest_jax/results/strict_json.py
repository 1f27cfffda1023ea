"""Strict JSON: NaN, infinity and missing values all become null."""

import datetime
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd


def flat(frame: pd.DataFrame) -> pd.DataFrame:
    """A table with its named index turned into columns."""
    return frame.reset_index(drop=all(name is None for name in frame.index.names))


def to_json_types(value: Any) -> Any:
    """Any value as dicts, lists, text, finite numbers and None."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    if isinstance(value, str | bool | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): to_json_types(item) for key, item in value.items()}
    if isinstance(value, pd.DataFrame):
        return to_json_types(flat(value).to_dict("records"))
    if isinstance(value, np.datetime64):
        return to_json_types(pd.Timestamp(value))
    if isinstance(value, datetime.date):
        return value.isoformat().removesuffix("T00:00:00")
    if hasattr(value, "tolist"):
        return to_json_types(value.tolist())
    if isinstance(value, list | tuple):
        return [to_json_types(item) for item in value]
    return to_json_types(value.to_dict()) if hasattr(value, "to_dict") else str(value)


def dumps(value: Any) -> str:
    """Any value as JSON text."""
    return json.dumps(to_json_types(value), indent=1, allow_nan=False)
