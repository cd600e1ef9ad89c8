"""Keeps each packed model, under a key of what went into it, for any number of processes."""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from onnxseq.errors import Error
from onnxseq.extras import require
from onnxseq.files import atomic_write, failing_to

_MODEL, _SIZES = "model.onnx", "sizes.json"


def key_of(*options: object, files: Iterable[tuple[str, Path]] = ()) -> str:
    """It changes with the options, with the named files' contents, and with onnxseq's code."""
    digests = [(name, _digest(path)) for name, path in files]
    return hashlib.sha256(repr((_code(), options, digests)).encode()).hexdigest()[:32]


def built(key: str, build: Callable[[Path], None]) -> Path:
    """The model's file. If there is none, one process has `build` write it, and the others wait."""
    entry = _folder() / key
    if _is_whole(entry):
        return entry / _MODEL
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock")):
            if not _is_whole(entry):
                _build(entry, build)
    except OSError as error:
        raise Error(
            f"cannot write to the cache {entry.parent}: {error.strerror or error}. "
            "Set ONNXSEQ_CACHE to another folder"
        ) from None
    return entry / _MODEL


def recall(alias: str) -> Path | None:
    with suppress(OSError, ValueError):
        entry = _folder() / (_folder() / f"{alias}.name").read_text("ascii")
        if _is_whole(entry):
            return entry / _MODEL
    return None


def remember(alias: str, model: Path) -> None:
    if recall(alias) != model:
        with atomic_write(_folder() / f"{alias}.name") as file:
            file.write(model.parent.name.encode())


def _build(entry: Path, build: Callable[[Path], None]) -> None:
    """The list of sizes comes last, so what a killed process leaves is never taken."""
    shutil.rmtree(entry, ignore_errors=True)
    entry.mkdir(exist_ok=True)  # Windows keeps a file that some process has mapped.
    try:
        build(entry / _MODEL)
        sizes = {path.name: path.stat().st_size for path in entry.iterdir() if path.is_file()}
        with atomic_write(entry / _SIZES) as file:
            file.write(json.dumps(sizes).encode())
    except BaseException:
        shutil.rmtree(entry, ignore_errors=True)
        raise


def _is_whole(entry: Path) -> bool:
    try:
        sizes = json.loads((entry / _SIZES).read_bytes())
        return all((entry / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError):
        return False


def _folder() -> Path:
    usual = require("platformdirs", "text", "TextModel").user_cache_dir("onnxseq")
    return Path(os.environ.get("ONNXSEQ_CACHE") or usual).expanduser().absolute()


@cache
def _code() -> str:
    """Installs from git differ under one version number."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()


def _digest(path: Path) -> str:
    with failing_to("read", path), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
