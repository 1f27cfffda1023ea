"""Files are written whole or not at all, and never over a file that is the user's own.

Each folder that is written to gets a ledger with the digest of every file that this product put there. A file
that is not in the ledger, or has changed since, is the user's.
"""

import glob
import hashlib
import json
import os
import stat
import threading
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from popest_jax.errors import InputError, WriteError

PathLike = str | os.PathLike[str]

LEDGER = ".popest-written.json"
LEDGER_FORMAT = 1

_LEDGER_LOCK = threading.Lock()


def digest_of(path: Path) -> str:
    """The SHA-256 of a file's bytes."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def is_ours(path: Path) -> bool:
    """Whether this product wrote the file, and nobody has changed it since."""
    digests = _ledger(path.parent).get(path.name)
    return digests is not None and path.is_file() and digest_of(path) in digests


def check_outputs(
    outputs: Mapping[str, PathLike | None], *, overwrite: bool = False, inputs: Iterable[object] = ()
) -> None:
    """Refuse, before the work, a file that cannot be written or that would replace one of the user's.

    Args:
        outputs: each option, such as "--decode", with its path or None.
        overwrite: allow a file to be replaced that this product did not write, or that has changed since.
        inputs: what the run reads. No output may replace these, even with `overwrite`.
    """
    _check_paths([(option, path) for option, path in outputs.items() if path is not None], overwrite, inputs)


def check_folder(
    out: PathLike | None, names: Iterable[str] = (), *, overwrite: bool = False, inputs: Iterable[object] = ()
) -> None:
    """`check_outputs` for the files of these names under --out."""
    if out is not None:
        _check_paths([("--out", Path(out) / name) for name in (*names, LEDGER)], overwrite, inputs)


def _check_paths(outputs: list[tuple[str, PathLike]], overwrite: bool, inputs: Iterable[object]) -> None:
    taken = {_real(path) for path in inputs if isinstance(path, str | os.PathLike)}
    for option, path in outputs:
        with _writing(path):
            if (target := _real(path)) in taken:
                raise WriteError(f"{option}: {path} is another file of this run. Choose another name.")
            taken.add(target)
            nearest = next(folder for folder in target.parents if folder.exists())
            if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
                raise WriteError(
                    f"{option}: {nearest} is not a folder that can be written to. Choose another."
                )
            _check_replaceable(target, overwrite or target.name == LEDGER)


def _check_replaceable(target: Path, overwrite: bool) -> None:
    if target.exists() and not target.is_file():
        raise WriteError(f"Cannot write {target}: it is a folder or a device. Choose another path.")
    if target.exists() and not overwrite and not is_ours(target):
        why = (
            "has changed since popest wrote it"
            if target.name in _ledger(target.parent)
            else "may be your own"
        )
        raise WriteError(
            f"{target.parent} already holds {target.name}, which {why}. "
            "Move it, choose another path, or replace it with --overwrite."
        )


@contextmanager
def atomic_path(path: PathLike, *, overwrite: bool = False, private: bool = False) -> Iterator[Path]:
    """Yield a scratch path that replaces `path` only when the block ends without an error.

    Args:
        overwrite: as in `check_outputs`.
        private: only the owner may read a new file. One that is replaced keeps its permissions.
    """
    with _writing(path):
        target = _real(path)
        _check_replaceable(target, overwrite)
        target.parent.mkdir(parents=True, exist_ok=True)
        for left_by_a_kill in target.parent.glob(f".{'[0-9a-f]' * 8}.{glob.escape(target.name)}"):
            left_by_a_kill.unlink(missing_ok=True)
        with _replacing(target, private) as scratch:
            yield scratch
            _check_replaceable(target, overwrite)  # A long job leaves time for an edit.
            _record(target, digest_of(scratch))


def write_text(path: PathLike, text: str, *, overwrite: bool = False, private: bool = False) -> None:
    """Write UTF-8 through `atomic_path`."""
    with atomic_path(path, overwrite=overwrite, private=private) as scratch:
        scratch.write_text(text, encoding="utf-8")


@contextmanager
def _replacing(target: Path, private: bool) -> Iterator[Path]:
    scratch = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}")
    try:
        scratch.touch(0o600 if private or target.exists() else 0o666, exist_ok=False)
        yield scratch
        if target.exists():
            _copy_permissions(target.stat(), scratch)
        elif private:
            scratch.chmod(0o600)  # Some writers make the file anew.
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def _copy_permissions(earlier: os.stat_result, path: Path) -> None:
    mode = stat.S_IMODE(earlier.st_mode)
    if earlier.st_gid != path.stat().st_gid:
        try:
            os.chown(path, -1, earlier.st_gid)
        except PermissionError:
            mode &= ~stat.S_IRWXG  # What one group was allowed must not pass to another.
    path.chmod(mode)


def _ledger(folder: Path) -> dict[str, list[str]]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return dict(json.loads((folder / LEDGER).read_bytes())["files"])
    return {}


def _record(target: Path, digest: str) -> None:
    # The ledger goes first and keeps the earlier digest too, so that a kill in between blocks no rerun.
    with _LEDGER_LOCK, _replacing(target.with_name(LEDGER), private=True) as scratch:
        files = _ledger(target.parent)
        files[target.name] = [*files.get(target.name, [])[-1:], digest]
        scratch.write_text(json.dumps({"format": LEDGER_FORMAT, "files": files}), encoding="utf-8")


def _real(path: PathLike) -> Path:
    return Path(os.path.realpath(Path(path).expanduser()))


@contextmanager
def _writing(path: PathLike) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error


def read_bytes(path: PathLike) -> bytes:
    """A file's content, or an `InputError` that says why not."""
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error


def decode(raw: bytes, encoding: str | None = None, name: str = "The file") -> str:
    """Text in the given encoding or, without one, in UTF-8, marked UTF-16 or Windows-1252."""
    from bs4.dammit import UnicodeDammit

    if not raw:  # The library would log that it could not decode it.
        return ""
    # Latin-1 takes any bytes, so the library never gets as far as guessing or replacing them.
    found = UnicodeDammit(raw, [encoding] if encoding else [], user_encodings=["utf-8", "cp1252", "latin-1"])
    if found.original_encoding != encoding if encoding else found.original_encoding == "latin-1":
        raise InputError(
            f"{name} is not {encoding or 'UTF-8 or Windows-1252'} text. Save it as UTF-8, or name its "
            "encoding with --encoding, such as shift_jis, gb18030, euc_kr, cp1250 or cp1251."
        )
    return found.unicode_markup or ""
