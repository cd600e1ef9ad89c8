"""The finished parts of a job, kept beside its output so that a killed job can go on.

The file is a run of records: a checksum, two sizes, JSON, and content. The first names the job.
A record that a crash cut short fails its checksum, and it and the rest are done again.
"""

from __future__ import annotations

import errno
import json
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from filelock import lock_descriptor

from onnxseq.datasets.scoring import Part
from onnxseq.errors import Error
from onnxseq.files import failing_to, hidden_beside, remove_locked

_HEADER = struct.Struct("<IQQ")


def journal_path(output: str) -> Path:
    return hidden_beside(Path(os.path.realpath(output)), "resume")


class Journal:
    """While it is open, no other job can write the same output."""

    def __init__(self, output: str, names: Sequence[str]) -> None:
        """It goes on with a job of any of these names, or starts one with the first."""
        self.path = journal_path(output)
        self._output = output
        with failing_to("write", output):
            self._file = self._lock()
            self._descriptor = self._file.fileno()
            self._end = 0
            records = self._records(os.fstat(self._descriptor).st_size)
            first = next(records, None)
            same = first is not None and first[0] in names
            self.parts = self.rows = 0
            self.restarted = not same and next(records, None) is not None
            if first is not None and same:
                self._end = first[2]
                for facts, _, self._end in records:
                    self.parts, self.rows = self.parts + 1, self.rows + facts[0]
            os.ftruncate(self._descriptor, self._end)
            if not same:
                self._append(names[0], b"")

    def add(self, part: Part) -> None:
        self._append(part[:-1], part.content)
        self.parts, self.rows = self.parts + 1, self.rows + part.rows

    def replay(self) -> Iterator[Part]:
        records = self._records(self._end)
        next(records)
        count = 0
        for facts, content, _ in records:
            yield Part.restored(facts, content)
            count += 1
        if count != self.parts:
            raise Error(f"{self.path} was damaged while the job ran: run it again")

    def close(self, keep: bool) -> None:
        if keep:
            self._file.close()
        else:
            remove_locked(self.path, self._file)

    def _lock(self) -> BinaryIO:
        while True:
            file = open(self.path, "r+b", buffering=0, opener=_open_private)  # noqa: SIM115
            if not lock_descriptor(file.fileno(), blocking=False):
                file.close()
                raise Error(f"another job is writing {self._output}")
            if os.fstat(file.fileno()).st_nlink:
                return file
            file.close()  # A job that has just finished removed it.

    def _append(self, facts: Any, content: bytes) -> None:
        text = json.dumps(facts).encode()
        checksum = zlib.crc32(content, zlib.crc32(text))
        with open(self._descriptor, "r+b", closefd=False) as file:
            file.seek(self._end)
            file.write(_HEADER.pack(checksum, len(text), len(content)) + text)
            file.write(content)
        self._end += _HEADER.size + len(text) + len(content)

    def _records(self, end: int) -> Iterator[tuple[Any, bytes, int]]:
        """Each whole record's facts and content, and where it ends."""
        at = 0
        with open(self._descriptor, "rb", closefd=False) as file:
            file.seek(0)
            while at + _HEADER.size <= end:
                checksum, text_size, size = _HEADER.unpack(file.read(_HEADER.size))
                at += _HEADER.size + text_size + size
                if at > end or not text_size:
                    return
                text, content = file.read(text_size), file.read(size)
                if zlib.crc32(content, zlib.crc32(text)) != checksum:
                    return
                yield json.loads(text), content, at


def _open_private(path: str, flags: int) -> int:
    """A journal holds the data, which may be private, whoever may read or write the folder."""
    if Path(path).is_symlink():  # Windows has no flag for this.
        raise OSError(errno.ELOOP, f"{path} is a link")
    return os.open(path, flags | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o600)
