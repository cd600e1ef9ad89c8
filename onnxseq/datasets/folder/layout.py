"""The files of an output folder.

A part is done once it has a receipt in `_onnxseq`, which readers of such folders pass over.
`_SUCCESS` comes last.
"""

from __future__ import annotations

import base64
import json
import re
import secrets
import socket
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import lock_descriptor

from onnxseq.datasets.folder.plan import Key
from onnxseq.datasets.places import OnDisk, Place
from onnxseq.datasets.read.sources import REQUESTS_AT_ONCE
from onnxseq.datasets.scoring import Part
from onnxseq.errors import Error
from onnxseq.files import failing_to

_STATE, _SUCCESS, _JOB, _LOCK = "_onnxseq", "_SUCCESS", "job", "lock"
_PART = re.compile(r"part-(\d{6,})-(\d{6,})\.(parquet|jsonl|jsonl\.gz)")


class Receipt(NamedTuple):
    key: Key
    is_last: bool  # of its stretch
    part: Part  # with the file's schema for its content


@dataclass(frozen=True)
class Folder:
    place: Place
    suffix: str
    job: str

    def part(self, key: Key) -> Place:
        return self.place / f"part-{_numbered(key)}{self.suffix}"

    @contextmanager
    def writing(self, target: Place) -> Iterator[BinaryIO]:
        draft = self._state / f"draft-{secrets.token_hex(8)}"
        with failing_to("write", target.shown), target.writing(draft) as file:
            yield file

    def record_schema(self, key: Key, schema: bytes) -> None:
        """For a part that has been written again."""
        with failing_to("read", self.place.shown):
            if receipt := self._receipt(key):
                self.sign(receipt._replace(part=receipt.part._replace(content=schema)))

    def sign(self, receipt: Receipt) -> None:
        facts = [
            receipt.is_last,
            receipt.part[:-1],
            base64.b64encode(receipt.part.content).decode(),
        ]
        with self.writing(self._state / _numbered(receipt.key)) as file:
            file.write(json.dumps(facts).encode())

    def check_shared(self) -> None:
        """Or each machine would write to a disk of its own."""
        with failing_to("read", self.place.shown):
            if self._owner() != self.job:
                raise Error(
                    f"a worker on {socket.gethostname()} does not see {self.place.shown}: "
                    "use an object store or a shared disk, or write one file"
                )

    @contextmanager
    def claimed(self) -> Iterator[bool]:
        """Empties it of any other job's parts, and says whether there were some."""
        with failing_to("write", self.place.shown):
            self._refuse_strangers()
            self.place.make_folder()
            self._state.make_folder()
            lock = self._lock()
        with lock:
            with failing_to("write", self.place.shown):
                (self.place / _SUCCESS).remove()
                stale = self._clear() if self._owner() != self.job else False
            yield stale

    def receipts(self) -> list[Receipt]:
        """Of the parts that are there."""
        with failing_to("read", self.place.shown), ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
            signed = {entry.name for entry in self._state.children()}
            names = (_PART.fullmatch(entry.name) for entry in self.place.children())
            keys = sorted(Key(int(name[1]), int(name[2])) for name in names if name)
            found = pool.map(self._receipt, [key for key in keys if _numbered(key) in signed])
            return [receipt for receipt in found if receipt]

    def finish(self) -> None:
        with failing_to("write", self.place.shown):
            _remove(entry for entry in self._state.children() if entry.name.startswith("draft-"))
        with self.writing(self.place / _SUCCESS):
            pass

    @property
    def _state(self) -> Place:
        return self.place / _STATE

    def _owner(self) -> str | None:
        if not (self._state / _JOB).is_file():
            return None
        with (self._state / _JOB).open() as file:
            return file.read().decode(errors="replace")

    def _receipt(self, key: Key) -> Receipt | None:
        with (self._state / _numbered(key)).open() as file:
            try:
                is_last, facts, schema = json.load(file)
                return Receipt(key, is_last, Part.restored(facts, base64.b64decode(schema)))
            except (ValueError, TypeError):
                return None

    def _refuse_strangers(self) -> None:
        if self.place.is_file():
            raise Error(f"cannot write {self.place.shown}: it is a file, not a folder")
        names = [entry.name for entry in self.place.children()] if self.place.is_folder() else []
        for name in sorted(names):
            is_ours = _STATE in names and (name in (_STATE, _SUCCESS) or _PART.fullmatch(name))
            if not is_ours and not name.startswith("."):
                raise Error(
                    f"cannot write {self.place.shown}: it holds {name}. "
                    "Name a new or empty folder, or a file"
                )

    def _lock(self) -> BinaryIO | nullcontext[None]:
        """A store has no locks."""
        if not isinstance(self.place, OnDisk):
            return nullcontext()
        file = Path(self._state.path, _LOCK).open("ab")  # noqa: SIM115
        if not lock_descriptor(file.fileno(), blocking=False):
            file.close()
            raise Error(f"another job is writing {self.place.shown}")
        return file

    def _clear(self) -> bool:
        """In an order that leaves no other job's part with a receipt, wherever it is cut short."""
        parts: list[Place] = []
        if self._state.is_folder():
            _remove(entry for entry in self._state.children() if entry.name not in (_JOB, _LOCK))
            parts += (entry for entry in self.place.children() if _PART.fullmatch(entry.name))
            _remove(parts)
        with self.writing(self._state / _JOB) as file:
            file.write(self.job.encode())
        return bool(parts)


def _numbered(key: Key) -> str:
    return f"{key.stretch:06}-{key.part:06}"


def _remove(places: Iterable[Place]) -> None:
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        list(pool.map(lambda place: place.remove(), places))
