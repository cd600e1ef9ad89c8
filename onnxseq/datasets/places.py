"""Where a file or folder is: on a disk, which needs no pyarrow, or in an object store."""

from __future__ import annotations

import io
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import quote

from onnxseq.errors import Error
from onnxseq.extras import require

_ADDRESS = re.compile(r"([a-z][a-z0-9+]+://)(?:[^?]*?:[^?]*@)?([^?]*)")
_BUFFER = 2**22  # Each read from a store is a request.


@dataclass(frozen=True)
class OnDisk:
    shown: str  # as the user wrote it
    path: str  # absolute, since a worker has another working folder

    @property
    def name(self) -> str:
        return Path(self.path).name

    def __truediv__(self, name: str) -> OnDisk:
        return OnDisk(str(Path(self.shown, name)), str(Path(self.path, name)))

    def is_folder(self) -> bool:
        return self.shown != "-" and Path(self.path).is_dir()

    def is_file(self) -> bool:
        return self.shown != "-" and Path(self.path).is_file()

    def stamp(self) -> tuple[str, int, int]:
        """The path, the size and the time. It raises OSError if nothing is there."""
        status = Path(self.path).stat()
        return self.path, status.st_size, status.st_mtime_ns

    def holds(self, other: Place) -> bool:
        """Whether `other` is this, or inside it, under whichever name."""
        inner, outer = (Path(os.path.realpath(place.path)) for place in (other, self))
        return isinstance(other, OnDisk) and inner.is_relative_to(outer)

    def children(self) -> list[OnDisk]:
        return [self / entry.name for entry in Path(self.path).iterdir()]

    def open(self, buffered: bool = True) -> Any:
        return Path(self.path).open("rb")

    def make_folder(self) -> None:
        Path(self.path).mkdir(exist_ok=True)

    def remove(self) -> None:
        Path(self.path).unlink(missing_ok=True)

    @contextmanager
    def writing(self, draft: Place) -> Iterator[BinaryIO]:
        """Whole or not at all. `atomic_write` would list the folder again for every part."""
        try:
            with Path(draft.path).open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            Path(draft.path).replace(self.path)
        finally:
            draft.remove()


@dataclass(frozen=True)
class InStore:
    shown: str  # without the address's credentials and options
    path: str
    store: Any = field(repr=False, compare=False)
    listed: tuple[bool, int, int] | None = None  # what a listing said: a folder? size, time

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def __truediv__(self, name: str) -> InStore:
        return InStore(f"{self.shown}/{name}", f"{self.path}/{name}", self.store)

    def is_folder(self) -> bool:
        return (facts := self._facts()) is not None and facts[0]

    def is_file(self) -> bool:
        return (facts := self._facts()) is not None and not facts[0]

    def stamp(self) -> tuple[str, int, int]:
        if (facts := self._facts()) is None:
            raise OSError("No such object or folder")
        return self.shown, *facts[1:]

    def holds(self, other: Place) -> bool:
        return f"{other.shown}/".startswith(f"{self.shown}/")

    def children(self) -> list[InStore]:
        entries = self.store.get_file_info(_import_stores().FileSelector(self.path))
        return [replace(self / entry.base_name, listed=_described(entry)) for entry in entries]

    def open(self, buffered: bool = True) -> Any:
        file = self.store.open_input_file(self.path)
        return io.BufferedReader(file, _BUFFER) if buffered else file

    def make_folder(self) -> None:
        """Only where folders are real. Elsewhere this would store an empty object."""
        if self.store.type_name not in ("s3", "gcs"):
            self.store.create_dir(self.path)

    def remove(self) -> None:
        with suppress(FileNotFoundError):
            self.store.delete_file(self.path)

    @contextmanager
    def writing(self, draft: Place) -> Iterator[BinaryIO]:
        """The draft is local, since a store cannot rename and pyarrow cannot call off an upload."""
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            try:
                with self.store.open_output_stream(self.path, compression=None) as upload:
                    shutil.copyfileobj(file, upload, _BUFFER)
            except BaseException:
                with suppress(OSError):
                    self.remove()
                raise

    def _facts(self) -> tuple[bool, int, int] | None:
        return self.listed or _described(self.store.get_file_info(self.path))


Place = OnDisk | InStore


def shown(path: str) -> str:
    """For messages: an address may hold a secret."""
    return "".join(found.groups()) if (found := _address(path)) else path


def locate(path: str) -> Place:
    if not _address(path):
        return OnDisk(path, str(Path(path).absolute()))
    stores, name = _import_stores(), shown(path).rstrip("/")
    try:
        store, inner = stores.FileSystem.from_uri(quote(path, safe="%/:?&=@+,;[]"))
    except (OSError, ValueError, ImportError, NotImplementedError) as error:
        # pyarrow quotes an address that it cannot parse.
        cause = re.sub(r"(://)\S*@", r"\1", str(error))
        raise Error(f"cannot use {name}: {cause}") from None
    if isinstance(store, stores.LocalFileSystem):
        return OnDisk(inner, inner)
    return InStore(name, inner.rstrip("/"), store)


def _address(path: str) -> re.Match[str] | None:
    return None if os.path.lexists(path) else _ADDRESS.match(path)


def _import_stores() -> Any:
    return require("pyarrow.fs", "arrow", "An object store")


def _described(entry: Any) -> tuple[bool, int, int] | None:
    kinds = _import_stores().FileType
    if entry.type == kinds.NotFound:
        return None
    # A listing may give milliseconds where a look at the object gives seconds.
    return entry.type == kinds.Directory, entry.size or 0, (entry.mtime_ns or 0) // 10**9
