"""The keys of a spec that only capture histories have."""

import dataclasses
from typing import Any

from popest_jax.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class CaptureKeys:
    history: str | None = None
    count: str | None = None

    def _check_capture_keys(self) -> None:
        for key in ("history", "count"):
            if getattr(self, key) is not None:
                check_text(key, getattr(self, key))

    def _set(self, **values: Any) -> None:
        for key, value in values.items():
            object.__setattr__(self, key, value)


def check_text(key: str, value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{key} must be text between quotes, not {value!r}.")
    return value
