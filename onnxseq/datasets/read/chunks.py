"""Some consecutive rows of one file: the unit that is read, scored and remembered."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import numpy as np

from onnxseq.batching.cells import Cells, Faults, Shape

MOST_ROWS = 4096
MOST_BYTES = 16 * 2**20  # unless one row has more
SOME_TEXTS = 64


class BadRow(NamedTuple):
    file: str
    unit: str  # line or row
    number: int
    column: str | None
    problem: str

    def __str__(self) -> str:
        column = f", column {self.column}" if self.column else ""
        return f"{self.file}, {self.unit} {self.number}{column}: {self.problem}"


class Chunk(Protocol):
    path: str
    blank: int  # lines that were left out

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice) -> Chunk: ...

    def bad_row(self, row: int, column: str | None, problem: str) -> BadRow:
        """A fault, with its place in the file."""

    def size(self, columns: Collection[str]) -> int:
        """Roughly how many numbers these columns hold."""

    def names(self) -> list[str]: ...

    def texts(self, column: str) -> list[str]:
        """A few of the column's values, if it holds text."""

    def has_bare_rows(self) -> bool:
        """Whether some row is a value by itself, not an object."""

    def unreadable(self) -> Faults:
        """Rows that have no columns at all."""

    def depth(self, column: str, bare: bool) -> int | None:
        """How deep the column's lists nest, if that shows."""

    def cells(
        self, column: str, bare: bool, shape: Shape, dtype: np.dtype, faults: Faults
    ) -> Cells:
        """With `bare`, a row that is a value by itself counts as this column."""

    def as_objects(self) -> list[str]:
        """Each row as the text of a JSON object."""

    def as_table(self, bad: Collection[int]) -> Any:
        """An Arrow table. Values in the `bad` rows may be given up if they do not fit."""
