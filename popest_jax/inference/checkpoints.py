"""Finished work kept on disk, so that a run that was cut short continues where it stopped."""

import copy
import hashlib
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from popest_jax.errors import InputError
from popest_jax.files import PathLike, atomic_path, write_text

FORMAT = 1
# The release that last changed what stored work means. Later releases continue from its folders.
_MEANING = "0.1.0"

Arrays = tuple[Any, ...]


def digest(content: Any) -> str:
    """The SHA-256 of anything that JSON can hold, whatever the order of its keys."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()


class Checkpoints:
    """Stores tuples of arrays under keys. With no folder it stores nothing.

    `subject` says what the folder is about, such as the data and the model: a folder about something else
    is refused unless `overwrite` is set. `settings` are whatever else the work depends on: work done under
    other settings is merely not reused.
    """

    def __init__(
        self,
        folder: PathLike | None = None,
        subject: Mapping[str, Any] | None = None,
        settings: Sequence[Any] = (),
        overwrite: bool = False,
    ) -> None:
        self._folder = None if folder is None else Path(folder).expanduser()
        self._subject = {name: digest(value) for name, value in (subject or {}).items()}
        self._settings, self._names = list(settings), []
        if self._folder is not None:
            self._claim(self._folder, overwrite)

    def _claim(self, folder: Path, overwrite: bool) -> None:
        try:
            earlier = dict(json.loads((folder / "subject.json").read_bytes())["subject"])
        except (OSError, ValueError, KeyError, TypeError):
            return
        if changed := [name for name, value in self._subject.items() if earlier.get(name) != value]:
            if not overwrite:
                raise InputError(
                    f"{folder} holds the work of a run that differs from this one in its "
                    f"{' and '.join(changed)}. Choose another --out, or replace that run with --overwrite."
                )
            for path in [*folder.glob("work-*.npz"), folder / "subject.json"]:
                path.unlink()

    def within(self, name: str) -> "Checkpoints":
        """The same folder, for another fit whose keys must not meet this one's."""
        inner = copy.copy(self)
        inner._names = [*self._names, name]
        return inner

    def under(self, settings: Sequence[Any]) -> "Checkpoints":
        """The same folder, for work that also depends on these settings."""
        inner = copy.copy(self)
        inner._settings = [*settings, *self._settings]
        return inner

    def _path(self, key: Any) -> Path | None:
        salt = [FORMAT, _MEANING, self._subject, digest(self._settings)]
        for name in self._names:
            salt = [salt, name]
        return self._folder and self._folder / f"work-{digest([salt, key])[:32]}.npz"

    def load(self, key: Any) -> Arrays | None:
        if (path := self._path(key)) is None:
            return None
        try:
            with path.open("rb") as stream, np.load(stream) as stored:
                return tuple(stored[name] for name in stored.files)
        except (OSError, ValueError, EOFError, zipfile.BadZipFile):
            return None  # Missing or damaged work is done again.

    def save(self, key: Any, arrays: Arrays) -> None:
        if (path := self._path(key)) is None:
            return
        subject = json.dumps({"format": FORMAT, "subject": self._subject})
        write_text(path.with_name("subject.json"), subject, overwrite=True)
        with atomic_path(path, overwrite=True, private=True) as scratch:
            np.savez(scratch, *arrays)

    def once(self, key: Any, compute: Callable[[], Arrays]) -> Arrays:
        """What is stored under `key`, or else what `compute` returns, which is then stored."""
        if (arrays := self.load(key)) is None:
            arrays = tuple(np.asarray(array) for array in compute())
            self.save(key, arrays)
        return arrays

    def each(self, keys: Sequence[Any], compute: Callable[[list[int]], Iterator[Arrays]]) -> Iterator[Arrays]:
        """One result for each key. `compute` is given the positions of those that are not yet stored."""
        stored = [self.load(key) for key in keys]
        missing = [position for position, arrays in enumerate(stored) if arrays is None]
        fresh = compute(missing) if missing else iter(())
        for key, arrays in zip(keys, stored, strict=True):
            if arrays is None:
                arrays = next(fresh)
                self.save(key, arrays)
            yield arrays
