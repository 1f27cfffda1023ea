"""Files are written whole or not at all."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from popest_jax.errors import InputError, first_few

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only when the block ends without an error."""
    target = Path(path).expanduser()
    scratch = target.parent / f".{uuid.uuid4().hex[:8]}.{target.name}"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(target)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror or error}. Choose another path.") from error


def check_folder(out: PathLike | None) -> None:
    """Refuse an unusable --out before the work, not after it."""
    if out is not None:
        folder = Path(out).expanduser().absolute()
        nearest = next(path for path in (folder, *folder.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(
                f"--out {out}: {nearest} is not a folder that can be written to. Choose another."
            )


def claim_files(folder: Path, manifest: str, names: Iterable[str]) -> set[str]:
    """The files that an earlier run's manifest lists. Any other among `names` is the user's own."""
    try:
        listed = json.loads((folder / manifest).read_bytes())["files"]
        earlier = {path.name for path in folder.iterdir() if path.name in listed}
    except (OSError, ValueError, KeyError, TypeError):
        earlier = set()
    if foreign := sorted(name for name in names if name not in earlier and (folder / name).exists()):
        raise InputError(
            f"{folder} already holds {first_few(foreign)}, which no earlier run wrote. "
            "Move it, or choose another --out."
        )
    return earlier


def write_text(path: PathLike, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def read_bytes(path: PathLike) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


def decode(raw: bytes) -> str:
    """Text from UTF-8, UTF-16 or Windows bytes."""
    from bs4.dammit import UnicodeDammit

    return UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""
