"""Defaults, limits and checks for the options that the families share."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import TypeVar, cast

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


def check_flag(option: str, value: object) -> bool:
    """Return `value` as True or False. Python would take the text "no" as true."""
    word = str(value).strip().lower()
    if word not in ("true", "yes", "1", "false", "no", "0", "none"):
        raise InputError(f"{option} must be True or False, not {value!r}.")
    return word in ("true", "yes", "1")


def refuse(given: Mapping[str, object], reason: str) -> None:
    """Refuse options that do not apply, so that none is silently ignored.

    Args:
        given: each option, such as "--chains", with its value. None, False and nothing count as not given.
        reason: what follows the option's name in the message, such as "applies only to --method nuts".
    """
    for option, value in given.items():
        if value is not None and value is not False and repeated(value):
            raise InputError(f"{option} {reason.rstrip('.')}. Leave it out.")


def check_level(level: object) -> float:
    """Return the level of an interval, a fraction."""
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise InputError(f"--level must lie between 0 and 1, such as 0.95, not {level!r}.")
    return float(level)


def check_seed(seed: object) -> int:
    """Return a seed that both NumPy and JAX take."""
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
        return (cast(Item, value),)
    return tuple(value)
