"""Which format an output has, and whether it can be written."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from onnxseq.datasets.places import InStore, Place
from onnxseq.datasets.read.sources import JSON_LINES, PARQUET, TABLES, is_other_format, kind_by_name
from onnxseq.datasets.write.json_lines import JsonLines
from onnxseq.datasets.write.npz import Npz
from onnxseq.datasets.write.parquet import Parquet
from onnxseq.datasets.write.scored import Format
from onnxseq.errors import Error
from onnxseq.files import failing_to, is_device


def format_for(output: str | None, with_nulls: bool = False) -> Format:
    name = (output or "").lower()
    if name.endswith(".npz"):
        return Npz()
    if (kind := kind_by_name(name)) != PARQUET:
        if kind in TABLES or is_other_format(name) or name.endswith((".zip", ".npz.gz")):
            raise Error(
                f"cannot write {output}: the formats are .parquet, .jsonl, .jsonl.gz and .npz"
            )
        return JsonLines(name.endswith(".gz"))
    if name.endswith(".gz"):
        raise Error(f"cannot write {output}: Parquet compresses by itself, so leave out .gz")
    return Parquet(with_nulls)


def parts_format(folder: Place, with_nulls: bool) -> tuple[Format, str]:
    """Parquet unless the folder's name says JSON Lines, and the parts' suffix."""
    name = folder.name.lower()
    if kind_by_name(name) == JSON_LINES:
        return format_for(name), ".jsonl.gz" if name.endswith(".gz") else ".jsonl"
    if isinstance(format_for(folder.shown), Npz):
        raise Error(f"cannot write {folder.shown}: a folder holds Parquet or JSON Lines")
    return Parquet(with_nulls), ".parquet"


def names_folder(output: str, place: Place) -> bool:
    with failing_to("write", place.shown):
        if not isinstance(place, InStore):
            with suppress(FileNotFoundError):
                place.stamp()  # From Python 3.14, `is_dir` hides a name that is too long.
            return output.endswith(("/", os.sep)) or place.is_folder()
        has_slash = output.partition("?")[0].endswith("/")
        if kind_by_name(place.name) and not has_slash and not place.is_folder():
            raise Error(
                f"cannot write {place.shown}: an object store takes a folder of parts, "
                "so end the name with /"
            )
        return True


def check_file(output: str, form: Format, skip_bad_rows: bool) -> None:
    if isinstance(form, Parquet) and is_device(output):
        raise Error(f"cannot write {output}: Parquet needs a file, not a pipe")
    if isinstance(form, Npz) and skip_bad_rows:
        raise Error("an .npz file has no nulls for skipped rows: write Parquet or JSON Lines")


def check_apart(output: Place, inputs: Sequence[Place]) -> None:
    for given in inputs:
        if given.is_folder() and given.holds(output):
            raise Error(
                f"the output would be inside the input {given.shown}, and be read the next time"
            )
