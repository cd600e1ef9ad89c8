"""Which format an output has, and whether it can be written."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from onnxseq.datasets.read.sources import PARQUET, is_other_format, kind_by_name
from onnxseq.datasets.write.json_lines import JsonLines
from onnxseq.datasets.write.npz import Npz
from onnxseq.datasets.write.parquet import Parquet
from onnxseq.datasets.write.scored import Format
from onnxseq.errors import Error
from onnxseq.files import is_device


def format_for(output: str | None, with_nulls: bool = False) -> Format:
    name = (output or "").lower()
    if name.endswith(".npz"):
        return Npz()
    if kind_by_name(name) != PARQUET:
        if is_other_format(name) or name.endswith((".zip", ".npz.gz")):
            raise Error(
                f"cannot write {output}: the formats are .parquet, .jsonl, .jsonl.gz and .npz"
            )
        return JsonLines(name.endswith(".gz"))
    if name.endswith(".gz"):
        raise Error(f"cannot write {output}: Parquet compresses by itself, so leave out .gz")
    return Parquet(with_nulls)


def check_output(output: str, form: Format, inputs: Sequence[str], skip_bad_rows: bool) -> None:
    with suppress(FileNotFoundError):
        Path(output).stat()  # From Python 3.14, `is_dir` hides a name that is too long.
    if Path(output).is_dir() or output.endswith(os.sep):
        raise Error(f"cannot write {output}: expected a file's name, got a folder's")
    if isinstance(form, Parquet) and is_device(output):
        raise Error(f"cannot write {output}: Parquet needs a file, not a pipe")
    if isinstance(form, Npz) and skip_bad_rows:
        raise Error("an .npz file has no nulls for skipped rows: write Parquet or JSON Lines")
    target = Path(output).resolve()
    for given in (Path(path) for path in inputs if path != "-"):
        if given.is_dir() and target.is_relative_to(given.resolve()):
            raise Error(f"the output would be inside the input {given}, and be read the next time")
