"""Formulas, read without running any code.

Variables and the few known functions are evaluated here. formulaic sees only placeholders joined by
operators, and says which columns they make.
"""

import ast
import dataclasses
import functools
import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from popest_jax.errors import InputError, unknown
from popest_jax.formulas.arithmetic import ARITHMETIC, MATH, calculate, text_in

MAX_COLUMNS = 500
_MAX_TOKENS = 400
_MAX_TERMS = 4096

_TOKEN = re.compile(
    r"""\s*(`[^`]+`|"[^"\\]*"|'[^'\\]*'|[^\W\d][\w.]*|"""
    r"""(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?|\*\*|[<>=!]=|\S)"""
)
_NAME = re.compile(r"`.+`|[^\W\d][\w.]*", re.DOTALL)
_FUNCTIONS = ("bands", "C", "lag", *MATH)
_OPERATORS = ("+", "-", "*", ":", "/", "(", ")", "0", "1")
_AS_PYTHON = {"^": "**", "&": "and", "|": "or"}  # As in R, comparisons bind first.

# Numbers, or categories whose order is that of the levels.
Values: TypeAlias = "np.ndarray | pd.Categorical[Any]"
# A column is the product of its factors: each a number, or the indicator of one level.
Column = tuple[tuple[str, str | None], ...]


@dataclasses.dataclass(frozen=True)
class Factor:
    """A variable, or a function of variables. C() sets `as_levels`, and may name the `baseline`."""

    label: str
    variables: tuple[str, ...]
    expression: ast.expr
    cuts: tuple[float, ...] = ()
    as_levels: bool = False
    baseline: str | None = None

    @property
    def is_variable(self) -> bool:
        return isinstance(self.expression, ast.Name) and not self.cuts

    def evaluate(self, variable: Callable[[str], Values]) -> Values:
        values = [variable(name) for name in self.variables]
        if self.is_variable and isinstance(values[0], pd.Categorical):
            return values[0]
        compared = {
            node.left.id
            for node in ast.walk(self.expression)
            if isinstance(node, ast.Compare) and isinstance(node.left, ast.Name) and text_in(node) is not None
        }
        for place, (name, value) in enumerate(zip(self.variables, values, strict=True)):
            if isinstance(value, pd.Categorical) and f"v{place}" not in compared:
                raise InputError(
                    f"{self.label} needs numbers, and {name!r} holds text. Use it as it is, or compare it "
                    "with a level between quotes."
                )
            if not isinstance(value, pd.Categorical) and f"v{place}" in compared:
                raise InputError(
                    f"{self.label} compares {name!r}, which holds numbers, with text. Drop the quotes."
                )
        with np.errstate(all="ignore"):
            # A variable by itself may stay in small whole numbers, in which arithmetic could overflow.
            floats = (one if isinstance(one, pd.Categorical) else one.astype(float) for one in values)
            numbers = np.asarray(values[0] if self.is_variable else calculate(self.expression, [*floats]))
        if self.cuts:
            bands = np.where(np.isnan(numbers), -1, np.searchsorted(self.cuts, numbers, side="right"))
            edges = [level_name(cut) for cut in self.cuts]
            inner = (f"{low} to <{high}" for low, high in itertools.pairwise(edges))
            return pd.Categorical.from_codes(bands, pd.Index([f"<{edges[0]}", *inner, f">={edges[-1]}"]))
        return as_levels(numbers) if self.as_levels else numbers


@dataclasses.dataclass(frozen=True)
class Formula:
    """A parsed formula.

    Attributes:
        skeleton: its text, with `f0`, `f1`, ... in place of the `factors`.
        groups: the x of each (1 | x).
    """

    factors: tuple[Factor, ...]
    skeleton: str
    groups: tuple[Factor, ...] = ()

    def columns(self, levels: Mapping[str, Sequence[str]]) -> list[Column]:
        """The columns, with treatment contrasts, given the levels of the factors that have any."""
        if self.skeleton == "1":
            return [()]
        from formulaic import model_matrix

        labels = [factor.label for factor in self.factors]
        sizes = {f"f{place}": len(levels.get(label, [""])) for place, label in enumerate(labels)}
        widest = max(
            (math.prod(sizes.get(part, 1) for part in term) for term in _terms(self.skeleton)), default=0
        )
        if widest > MAX_COLUMNS:
            raise InputError(f"a term has {widest:,} levels; the limit is {MAX_COLUMNS}. Merge some levels")
        frame = pd.DataFrame(
            {
                name: pd.Categorical([0], range(size)) if label in levels else [1.0]
                for (name, size), label in zip(sizes.items(), labels, strict=True)
            },
            index=[0],
        )
        return [
            tuple(
                (labels[int(place)], levels[labels[int(place)]][int(level)] if level else None)
                for place, level in re.findall(r"f(\d+)(?:\[(?:T\.)?(\d+)\])?", name)
            )
            for name in model_matrix(self.skeleton, frame, context={}).columns
        ]


def lagged(name: str) -> str | None:
    """The x of a variable lag(x)."""
    return name[4:-1] if name.startswith("lag(") and name.endswith(")") else None


def level_name(level: float | str) -> str:
    """A level as text: 2.0 is "2"."""
    return level if isinstance(level, str) else f"{level + 0.0:.15g}"


def as_levels(numbers: np.ndarray) -> pd.Categorical:
    """Numbers as categories, in rising order."""
    codes, distinct = pd.factorize(numbers, sort=True)
    recode, names = pd.factorize(pd.Index([level_name(number) for number in distinct]))
    return pd.Categorical.from_codes(np.append(recode, -1)[codes], names)


@functools.lru_cache(maxsize=256)
def parse_formula(text: str, shrunk: bool = False) -> Formula:
    """With `shrunk`, the formula may add terms such as (1 | town)."""
    tokens = _TOKEN.findall(unicodedata.normalize("NFC", text))
    if tokens[:1] == ["~"]:
        tokens = tokens[1:]
    if not 0 < len(tokens) <= _MAX_TOKENS:
        raise InputError(f"A formula needs from 1 to {_MAX_TOKENS} parts, as in '~ female + region'.")
    factors: dict[str, Factor] = {}
    tokens, groups = _without_groups(tokens) if shrunk else (tokens, ())
    skeleton, place = [], 0
    while place < len(tokens):
        token, end = tokens[place], place + 1
        if _NAME.fullmatch(token):
            end = _closing(tokens, end) if tokens[end : end + 1] == ["("] else end
            factor = _factor(tokens[place:end])
            factors.setdefault(factor.label, factor)
            token = f"f{list(factors).index(factor.label)}"
        elif token in ("**", "^") and tokens[end : end + 1] in (["2"], ["3"]):
            token, end = f"** {tokens[end]}", end + 1
        elif token not in _OPERATORS:
            raise InputError(
                f"{token!r} has no meaning here. Join variables with +, : or *, put a name with spaces or "
                "signs between backticks, and put arithmetic inside I()."
            )
        skeleton.append(token)
        place = end
    formula = Formula(tuple(factors.values()), " ".join(skeleton), groups)
    if formula.skeleton != "1" and not _terms(formula.skeleton):
        raise InputError("The formula has no terms. Write '~ 1' for a constant.")
    return formula


def _without_groups(tokens: list[str]) -> tuple[list[str], tuple[Factor, ...]]:
    """The formula without its terms (1 | x), and those x as categories."""
    groups = {}
    while starts := [place for place in range(len(tokens)) if tokens[place : place + 3] == ["(", "1", "|"]]:
        start, end = starts[0], _closing(tokens, starts[0])
        if (
            tokens[start - 1 : start] not in ([], ["+"])
            or tokens[end : end + 1] not in ([], ["+"])
            or end - start < 5
        ):
            raise InputError("A shrunk effect is a term of its own, as in '~ female + (1 | town)'.")
        factor = _factor(tokens[start + 3 : end - 1])
        groups[factor.label] = dataclasses.replace(factor, label=f"(1 | {factor.label})", as_levels=True)
        tokens = tokens[: start - 1] + tokens[end:] if start else ["1", *tokens[end:]]
    return tokens, tuple(groups.values())


def parse_factor(text: str) -> Factor:
    """One column's name, whatever signs it holds, or one call such as `bands(age, [36, 61])`."""
    text = text.strip()
    is_call = text.partition("(")[0].strip() in _FUNCTIONS and "(" in text
    formula = parse_formula(text if is_call else f"`{text.strip('`')}`")
    if formula.skeleton != "f0":
        raise InputError(f"{text!r} is not one covariate. Name a column, or write bands(age, [36, 61]).")
    return formula.factors[0]


def _terms(skeleton: str) -> list[list[str]]:
    from formulaic import Formula as Parsed

    # An upper bound on the number of terms, since expanding a long product would never end.
    bound = re.sub(r"f\d+|\b[01]\b", "1.", skeleton).replace("-", "+")
    bound = re.sub(r"(?<!\*)[*/](?!\*)", "@", bound).replace(":", "*")
    try:
        if _most_terms(ast.parse(bound, mode="eval").body) > _MAX_TERMS:
            raise InputError("The formula expands to too many terms. Use fewer interactions.")
        return [[factor.expr for factor in term.factors] for term in Parsed(skeleton)]  # pyright: ignore
    except InputError:
        raise
    except Exception as error:  # formulaic and ast each have several errors for bad syntax.
        raise InputError("The formula is not well formed. Write it like '~ female + region'.") from error


def _most_terms(node: Any) -> float:
    if isinstance(node, ast.BinOp):
        left, right = _most_terms(node.left), _most_terms(node.right)
        if isinstance(node.op, ast.MatMult):
            return left + right + left * right
        return float(ARITHMETIC[type(node.op)](min(left, 1e9), right))
    return _most_terms(node.operand) if isinstance(node, ast.UnaryOp) else float(node.value)


def _closing(tokens: list[str], opening: int) -> int:
    depths = itertools.accumulate((token == "(") - (token == ")") for token in tokens[opening:])
    for offset, depth in enumerate(depths):
        if depth == 0:
            return opening + offset + 1
    raise InputError("A bracket is never closed. Add the missing ')'.")


def _factor(tokens: list[str]) -> Factor:
    label = "".join(tokens).replace(",", ", ").replace("`", "")
    variables: dict[str, str] = {}
    source = []
    # Last year's value is a variable in its own right.
    while places := [
        k
        for k in range(len(tokens) - 3)
        if (tokens[k], tokens[k + 1], tokens[k + 3]) == ("lag", "(", ")") and _NAME.fullmatch(tokens[k + 2])
    ]:
        k = places[0]
        tokens = [*tokens[:k], f"`lag({tokens[k + 2].strip('`')})`", *tokens[k + 4 :]]
    for token, following in zip(tokens, [*tokens[1:], ""], strict=True):
        if _NAME.fullmatch(token) and following == "(":
            if token not in _FUNCTIONS:
                raise unknown("function", token, _FUNCTIONS)
        elif _NAME.fullmatch(token):
            token = variables.setdefault(token.strip("`"), f"v{len(variables)}")
        source.append(_AS_PYTHON.get(token, token))
    try:
        factor = _from_syntax(label, tuple(variables), ast.parse(" ".join(source), mode="eval").body)
        with np.errstate(all="ignore"):
            calculate(factor.expression, [np.ones(1)] * len(variables))
    except (SyntaxError, ValueError, TypeError, OverflowError) as error:
        raise InputError(
            f"{label} is not understood. Write bands(x, [36, 61]) with rising cuts, C(x), C(x, 'baseline'), "
            "log(x), sqrt(x), exp(x), I(x ** 2), I(x >= 2 & x < 5) or I(x == 'F')."
        ) from error
    return factor


def _from_syntax(label: str, variables: tuple[str, ...], node: ast.expr) -> Factor:
    if not variables:
        raise ValueError("no variable")
    match node:
        case ast.Call(ast.Name("bands"), [inner, ast.List() as listed], []):
            cuts = tuple(float(cut) + 0 * cut for cut in ast.literal_eval(listed))
            if (
                not cuts
                or not np.isfinite(cuts).all()
                or sorted(set(map(level_name, cuts)), key=float) != [*map(level_name, cuts)]
            ):
                raise ValueError("bad cuts")
            return Factor(label, variables, inner, cuts)
        case ast.Call(ast.Name("C"), [inner], []):
            return Factor(label, variables, inner, as_levels=True)
        case ast.Call(ast.Name("C"), [inner, ast.Constant(str() | int() | float() as level)], []):
            return Factor(label, variables, inner, as_levels=True, baseline=level_name(level))
    return Factor(label, variables, node)
