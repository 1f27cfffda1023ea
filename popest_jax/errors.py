"""The errors that users see. Every message names a cause and a remedy."""

import difflib
from collections.abc import Iterable
from itertools import islice
from typing import Any


class PopestError(Exception):
    """Base of every error that this package raises on purpose."""

    exit_status = 1


class InputError(PopestError, ValueError):
    """The data, the spec or an option is wrong."""

    exit_status = 2


class WriteError(InputError):
    """An output cannot be written. `result`, when the work was already done, holds it."""

    result: Any = None


class EstimationError(PopestError):
    """The data support no estimate."""

    exit_status = 3


class ConvergenceError(EstimationError):
    """The fit did not converge. `result`, when there is one, holds what it reached, for diagnosis."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def first_few(items: Iterable[object], total: int | None = None, limit: int = 5) -> str:
    """Join the first few items for a message; `total` saves walking a long iterable."""
    if total is None:
        items = list(items)
        total = len(items)
    shown = ", ".join(str(item) for item in islice(items, limit))
    return shown if total <= limit else f"{shown} and {total - limit:,} more"


def unknown(kind: str, name: object, valid: Iterable[object], where: str = "") -> InputError:
    """The error for a name that is not among the valid ones, with the nearest that is."""
    by_lower = {str(choice).lower(): str(choice) for choice in valid}
    nearest = difflib.get_close_matches(str(name).lower(), by_lower, n=1, cutoff=0.5)
    hint = f" Did you mean {by_lower[nearest[0]]!r}?" if nearest else ""
    choices = f" Choose from: {first_few(by_lower.values(), limit=25)}." if by_lower else ""
    return InputError(f"Unknown {kind} {name!r}{f' in {where}' if where else ''}.{hint}{choices}")
