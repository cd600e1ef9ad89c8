"""From a file's bytes to its lines."""

from __future__ import annotations

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from onnxseq.datasets.places import Place
from onnxseq.errors import Error
from onnxseq.files import failing_to

MAX_LINE = 2**28  # characters
ZIP = b"PK\x03\x04"


def name_of(place: Place) -> str:
    return "standard input" if place.shown == "-" else place.shown


def numbered_lines(
    place: Place, encoding: str | None, newline: str | None = None
) -> Generator[tuple[int, str], None, None]:
    """With their ends. `newline` is as for `open`."""
    with _open_text(place, encoding, newline) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
            if len(line) == MAX_LINE:
                raise Error(
                    f"{name_of(place)}, line {number}: a line may have {MAX_LINE:,} characters"
                )
            yield number, line.lstrip("\ufeff")  # Joined files have several marks.


def check_encoding(line: str) -> None:
    try:
        line.isascii() or line.encode()
    except UnicodeError:
        raise ValueError(
            "is not UTF-8: save the file as UTF-8, or name its --encoding, such as cp1252"
        ) from None
    if "\0" in line:
        raise ValueError("has a NUL character: save the file as UTF-8")


@contextmanager
def _open_text(
    place: Place, encoding: str | None, newline: str | None
) -> Iterator[io.TextIOWrapper]:
    """Perhaps gzipped. A byte order mark, as Windows tools write, overrules `encoding`."""
    path = place.shown
    try:
        with failing_to("read", path), ExitStack() as stack:
            raw: Any = sys.stdin.buffer if path == "-" else stack.enter_context(place.open())
            if raw.peek(2)[:2] == b"\x1f\x8b":
                raw = gzip.GzipFile(fileobj=raw)
            if (start := raw.peek(4)[:4]) == b"PAR1":
                raise Error(f"cannot read {path}: Parquet cannot come gzipped or through a pipe")
            if start == ZIP:
                raise Error(f"cannot read {path}: it is a zip archive, so unpack it first")
            if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
                encoding = "utf-16"
            elif not encoding or start.startswith(codecs.BOM_UTF8):
                encoding = "utf-8-sig"
            # Bytes that are not UTF-8 are let through, so that their line can be named.
            yield io.TextIOWrapper(raw, encoding, "surrogateescape", newline)
    except (UnicodeError, EOFError, zlib.error) as error:
        raise Error(f"cannot read {path}: {error}") from None
