"""From a source to the file that runs it. What builds one is imported only when it is needed."""

from __future__ import annotations

import os
import re
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

from onnxseq.errors import Error
from onnxseq.files import PathLike, stamp
from onnxseq.text import cache
from onnxseq.text.sources import ONNX_WEIGHTS, SMALL_FILES, TORCH_WEIGHTS, download, is_name


def locate(source: PathLike, int8: bool, revision: str | None) -> Path:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise Error(f"expected a model's name, a folder or a file, got {source!r}")
    if is_name(source):
        return _of_name(str(source), int8, revision)
    if revision is not None:
        raise Error(f"a revision goes with a model's name, and {source} is a path")
    path = Path(stamp(source)[0])
    if path.is_dir():
        return _of_folder(path, int8)
    if not path.is_file():
        raise Error(f"{source} is not an ONNX model: it is a device or a pipe")
    return _in_int8(path) if int8 else path


def _of_name(name: str, int8: bool, revision: str | None) -> Path:
    """The hub is asked once, so that vectors do not change unasked. A branch is asked each time."""
    is_settled = revision is None or re.fullmatch("[0-9a-f]{40}", revision)
    alias = cache.key_of(name, revision or "main", int8)
    if is_settled and (known := cache.recall(alias)):
        return known
    from onnxseq.text.building import onnx_file_in
    from onnxseq.text.recipe import Recipe

    folder = download(name, revision, (*SMALL_FILES, *ONNX_WEIGHTS))
    if onnx_file_in(folder, Recipe(folder)) is None:
        folder = download(name, revision, (*SMALL_FILES, *ONNX_WEIGHTS, *TORCH_WEIGHTS))
    cache.remember(alias, path := _of_folder(folder, int8))
    return path


def _of_folder(folder: Path, int8: bool) -> Path:
    def build(path: Path) -> None:
        from onnxseq.text.building import build

        build(folder, path, int8)

    near = {
        path.relative_to(folder).as_posix(): path for p in ("*", "*/*") for path in folder.glob(p)
    }
    patterns = (*SMALL_FILES, *ONNX_WEIGHTS, *TORCH_WEIGHTS)
    files = [
        (name, path)
        for name, path in sorted(near.items())
        if any(fnmatchcase(name, pattern) for pattern in patterns) and path.is_file()
    ]
    return cache.built(cache.key_of(int8, files=files), build)


def _in_int8(path: Path) -> Path:
    from onnxseq.text.building import files_unless_int8, quantise

    if not (files := files_unless_int8(path)):
        return path
    return cache.built(cache.key_of(files=[("", file) for file in files]), partial(quantise, path))
