"""Defaults, limits and checks for the options that the families share."""

from collections.abc import Iterable
from numbers import Integral, Real
from typing import TypeVar

from popest_jax.errors import InputError, unknown

SEED = 0
LEVEL = 0.95
CHAINS = 4
DRAWS = 1000

MAX_REPLICATES = 1_000_000
MAX_DRAWS = 1_000_000
MAX_CHAINS = 256

Item = TypeVar("Item")


def check_choice(option: str, value: object, choices: Iterable[str]) -> str:
    """Return the choice that `value` names, in any letter case."""
    choices = list(choices)
    if (name := str(value).strip().lower()) not in choices:
        raise unknown(option, value, choices)
    return name


def check_count(option: str, value: object, low: int, high: int) -> int:
    """Return `value` as a whole number from `low` to `high`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise InputError(f"{option} must be a whole number from {low:,} to {high:,}, not {value!r}.")
    return int(value)


def check_level(level: object) -> float:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise InputError(f"--level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return float(level)


def check_seed(seed: object) -> int:
    return check_count("--seed", seed, 0, 2**32 - 1)


def check_sampling(chains: object, draws: object) -> tuple[int, int]:
    """Return the number of chains and of draws per chain."""
    chains = check_count("--chains", chains, 1, MAX_CHAINS)
    return chains, check_count(f"--draws (with {chains} chains)", draws, 10, 4 * MAX_DRAWS // max(chains, 4))


def repeated(value: Item | Iterable[Item] | None) -> tuple[Item, ...]:
    """A repeatable option as a tuple, so that `by="region"` means `by=["region"]`."""
    if value is None:
        return ()
    if isinstance(value, str) or not isinstance(value, Iterable):
        return (value,)  # pyright: ignore[reportReturnType]
    return tuple(value)
