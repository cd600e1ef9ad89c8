"""Writing a file whole or not at all, and telling whether one has changed."""

from __future__ import annotations

import hashlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from onnxseq.errors import Error

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike, *, locked: bool = False) -> Iterator[BinaryIO]:
    """A file that replaces `path` if the block succeeds, and leaves no trace otherwise.

    A caller that has `locked` other writers out takes over the draft of one that was killed.
    """
    try:
        if Path(path).exists() and not Path(path).is_file():
            with Path(path).open("wb") as stream:  # A pipe or device cannot be replaced.
                yield stream
            return
        target = Path(path).resolve()
        draft = hidden_beside(target, "part" if locked else f"{secrets.token_hex(4)}.part")
        try:
            if locked:
                draft.unlink(missing_ok=True)
            with draft.open("xb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror or error}") from None


def hidden_beside(path: Path, suffix: str) -> Path:
    name = os.fsencode(path.name)
    stem = path.name if len(name) <= 200 else hashlib.sha256(name).hexdigest()
    return path.with_name(f".{stem}.{suffix}")


def stamp(path: PathLike) -> tuple[str, int, int]:
    """What changes when a file does."""
    try:
        status = Path(path).stat()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    return str(Path(path).absolute()), status.st_size, status.st_mtime_ns
