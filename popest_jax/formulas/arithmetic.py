"""The arithmetic and the comparisons inside a formula's calls, worked out without running any code."""

import ast
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from popest_jax.errors import unknown

MATH = {"log": np.log, "sqrt": np.sqrt, "exp": np.exp, "I": np.positive}
ARITHMETIC = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
}
_COMPARISONS = {
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}


def calculate(node: ast.expr, values: Sequence[Any]) -> Any:
    """The value of an expression in which `v0`, `v1`, ... stand for these `values`."""
    match node:
        case ast.Name(name) if re.fullmatch(r"v\d+", name):
            return values[int(name[1:])]
        case ast.Constant(int() | float() as number):
            return float(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -calculate(operand, values)
        case ast.BinOp(left, operator, right) if type(operator) in ARITHMETIC:
            return ARITHMETIC[type(operator)](calculate(left, values), calculate(right, values))
        case ast.Call(ast.Name(name), [argument], []) if name in MATH:
            return MATH[name](calculate(argument, values))
        case ast.Compare(ast.Name() as left, [operator], _) if (text := text_in(node)) is not None:
            return _is_level(calculate(left, values), text, isinstance(operator, ast.Eq))
        case ast.Compare(left, [operator], [right]) if type(operator) in _COMPARISONS:
            left, right = calculate(left, values), calculate(right, values)
            return np.where(np.isnan(left + right), np.nan, _COMPARISONS[type(operator)](left, right))
        case ast.BoolOp(operator, parts):
            truths = np.broadcast_arrays(*(np.sign(np.abs(calculate(part, values))) for part in parts))
            return (np.min if isinstance(operator, ast.And) else np.max)(truths, axis=0)
    raise ValueError("not arithmetic")


def text_in(node: ast.Compare) -> str | None:
    """The level in `x == "level"` or `x != "level"`."""
    match node:
        case ast.Compare(_, [ast.Eq() | ast.NotEq()], [ast.Constant(str() as text)]):
            return text
    return None


def _is_level(values: "np.ndarray | pd.Categorical[Any]", level: str, wanted: bool) -> np.ndarray:
    if not isinstance(values, pd.Categorical):
        return values  # The trial of the syntax has only numbers.
    if level not in values.categories:
        raise unknown("level", level, values.categories)
    return np.where(values.codes < 0, np.nan, (values == level) == wanted)
