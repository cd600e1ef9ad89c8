"""Tells a file's format from its content, and opens it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from onnxseq.convert.bigdl import modules as bigdl
from onnxseq.convert.bigdl.storages import MAGIC as WEIGHT_FILE
from onnxseq.convert.saved.module import Damaged, Saved
from onnxseq.convert.torch7 import modules as torch7
from onnxseq.convert.torch7 import reader
from onnxseq.errors import Error
from onnxseq.files import PathLike

_HEAD = 2**16
_JAVA = b"\xac\xed\x00\x05"


def is_saved_model(source: Any) -> bool:
    """Whether `source` is the path of something that Torch7 or BigDL wrote."""
    if not isinstance(source, str | os.PathLike):
        return False
    try:
        # A pipe cannot be looked into and then read again.
        head = _read(source, _HEAD) if Path(source).is_file() else b""
    except (OSError, Error):
        return False
    return (
        head.startswith((_JAVA, WEIGHT_FILE)) or reader.recognises(head) or bigdl.recognises(head)
    )


def load(path: PathLike, weights: PathLike | None = None) -> Saved:
    head = _read(path, _HEAD)
    try:
        if head.startswith(_JAVA):
            raise Damaged(
                "it is a Java-serialised file, as BigDL's `save` writes, and only a JVM can read "
                "it. Load it in BigDL and write it again with `saveModule`"
            )
        if head.startswith(WEIGHT_FILE):
            raise Damaged(
                "it is BigDL's weight file. Name the model's file, and this one with weights= or "
                "--weights"
            )
        if not reader.recognises(head):
            return bigdl.load(_read(path), None if weights is None else _read(weights))
        if weights is not None:
            raise Damaged("it is a Torch7 file, and only BigDL has a separate weight file")
        return torch7.load(_read(path))
    except Damaged as damage:
        raise Error(f"cannot read {path}: {damage}") from None


def _read(path: PathLike, count: int = -1) -> bytes:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"expected the path of a file, got {type(path).__name__}")
    try:
        if Path(path).is_char_device():  # It may never end.
            raise Error(f"cannot read {path}: it is a device")
        with Path(path).open("rb") as file:
            return file.read(count)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
