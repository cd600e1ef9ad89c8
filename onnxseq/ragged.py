"""The batch type: sequences of different lengths, end to end in one array."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import pairwise
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike

from onnxseq import arrow_lists
from onnxseq.errors import InputError
from onnxseq.extras import require


class Ragged:
    """A batch of sequences that indexes and iterates like a list of arrays.

    `values` is `[total steps, ...]` and is not copied. `lengths` is `int64[batch]`.
    """

    def __init__(self, values: ArrayLike, lengths: ArrayLike) -> None:
        self.values = as_array(values, "Ragged values")
        counts = as_array(lengths, "Ragged lengths")
        if self.values.ndim == 0:
            raise InputError("Ragged: expected values of shape [total steps, ...], got a scalar")
        if counts.ndim != 1 or (counts.size and counts.dtype.kind not in "iu"):
            raise InputError(f"Ragged: expected a list of integer lengths, got {describe(counts)}")
        if (counts < 0).any():
            raise InputError(f"Ragged: expected lengths that are not negative, got {counts.min()}")
        if (total := sum(counts.tolist())) != len(self.values):
            raise InputError(
                "Ragged: expected lengths that add up to the number of steps, "
                f"{len(self.values)}, but they add up to {total}"
            )
        self.lengths = counts.astype(np.int64)

    @classmethod
    def from_sequences(cls, sequences: Iterable[ArrayLike]) -> Ragged:
        """Copies a list of sequences, each `[steps, ...]`, into one batch."""
        arrays = [
            s if type(s) is np.ndarray else as_array(s, f"sequence {index}")
            for index, s in enumerate(sequences)
        ]
        # A bare [] says nothing about the type or shape of its steps.
        telling = [a for a in arrays if a.shape != (0,)] or arrays or [np.empty(0)]
        try:
            lengths = np.array([len(a) for a in arrays], np.int64)
            values = np.concatenate(telling) if len(telling) > 1 else telling[0].copy()
        except (TypeError, ValueError):
            raise InputError(_why_not_a_batch(arrays)) from None
        return unchecked(values, lengths)

    @classmethod
    def from_arrow(cls, column: Any) -> Ragged:
        """A read-only view of an Arrow column of lists. Several chunks are joined, which copies."""
        return unchecked(*arrow_lists.to_numpy(column, ragged=True))

    def to_arrow(self) -> Any:
        """A `pyarrow` list array on the same memory. A step's axes become fixed-size lists."""
        return arrow_lists.from_numpy(self.values, [self.lengths])

    @classmethod
    def from_padded(cls, padded: ArrayLike, lengths: ArrayLike) -> Ragged:
        """Copies the first `lengths[i]` steps of each row of `[batch, steps, ...]`."""
        rows, counts = as_array(padded, "padded"), as_array(lengths, "Ragged lengths")
        if rows.ndim < 2 or counts.shape != rows.shape[:1] or counts.dtype.kind not in "iuf":
            raise InputError(
                "Ragged: expected an array [batch, steps, ...] and lengths [batch], "
                f"got {describe(rows)} and {describe(counts)}"
            )
        if counts.max(initial=0) > (steps := rows.shape[1]):
            raise InputError(f"Ragged: expected lengths of at most {steps}, got {counts.max()}")
        return cls(rows[np.arange(steps) < counts[:, np.newaxis]], counts)

    def to_padded(self, fill: Any = 0, steps: int | None = None) -> np.ndarray:
        """A copy, `[batch, steps, ...]`, filled on the right. By default as long as the longest."""
        longest = int(self.lengths.max(initial=0))
        if steps is None:
            steps = longest
        elif steps < longest:
            raise InputError(f"Ragged: expected steps of at least {longest}, got {steps}")
        try:
            with np.errstate(all="ignore"):
                filler = np.array(fill, self.values.dtype)
            fits = filler.dtype.kind not in "biu" or (filler == fill).all()
        except (TypeError, ValueError, OverflowError):
            fits = False
        if not fits:
            raise InputError(f"Ragged: expected a fill of type {self.values.dtype}, got {fill!r}")
        padded = np.full((len(self), steps, *self.values.shape[1:]), filler)
        padded[np.arange(steps) < self.lengths[:, np.newaxis]] = self.values
        return padded

    @classmethod
    def from_torch(cls, jagged: Any) -> Ragged:
        """A view of a nested tensor. One with holes, or not on the CPU, is copied."""
        if not getattr(jagged, "is_nested", False):
            raise InputError(f"Ragged: expected a nested tensor, got {type(jagged).__name__}")
        tensor = jagged.detach().cpu()
        if str(tensor.layout) != "torch.jagged":
            return cls.from_sequences(tensor.unbind())
        if not all(isinstance(size, int) for size in tensor.shape[2:]):
            raise InputError("Ragged: expected a tensor whose jagged axis is 1, after the batch")
        if tensor.lengths() is not None:
            return cls.from_sequences(tensor.unbind())
        offsets = tensor.offsets().numpy()
        return cls(tensor.values()[offsets[0] : offsets[-1]], np.diff(offsets))

    def to_torch(self) -> Any:
        """A jagged tensor on the same memory, unless that is read-only, as Arrow's is."""
        torch = require("torch", "torch", "Ragged.to_torch")
        values = np.require(self.values, self.values.dtype.newbyteorder("="), ["C", "W"])
        if values.dtype.kind not in "biufc":
            raise InputError(f"Ragged: expected numbers for PyTorch, got {describe(values)}")
        return torch.nested.nested_tensor_from_jagged(
            torch.from_numpy(values),
            torch.tensor(self._offsets),
            min_seqlen=min(self.lengths.tolist(), default=0),
            max_seqlen=int(self.lengths.max(initial=0)),
        )

    @cached_property
    def _offsets(self) -> list[int]:
        return [0, *np.cumsum(self.lengths).tolist()]

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.values[start:end] for start, end in pairwise(self._offsets))

    @overload
    def __getitem__(self, index: int) -> np.ndarray: ...
    @overload
    def __getitem__(self, index: slice) -> Ragged: ...
    def __getitem__(self, index: int | slice) -> np.ndarray | Ragged:
        if isinstance(index, slice):
            chosen = [self[i] for i in range(len(self))[index]]
            return unchecked(np.concatenate([self.values[:0], *chosen]), self.lengths[index])
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"no sequence {index} in a batch of {len(self)}")
        position = index % len(self)
        return self.values[self._offsets[position] : self._offsets[position + 1]]

    def __repr__(self) -> str:
        lengths = np.array2string(self.lengths, separator=", ", threshold=12)
        return f"Ragged({describe(self.values)}, lengths={lengths})"


def unchecked(values: np.ndarray, lengths: np.ndarray) -> Ragged:
    """A batch from parts that are known to agree."""
    batch = Ragged.__new__(Ragged)
    batch.values, batch.lengths = values, lengths
    return batch


def as_array(data: Any, what: str) -> np.ndarray:
    try:
        return np.asarray(data)
    except (TypeError, ValueError, RuntimeError) as error:
        cause = "steps of different shapes" if "inhomogeneous" in str(error) else error
        raise InputError(f"{what}: expected an array, got {cause}") from None


def describe(array: np.ndarray) -> str:
    return f"{array.dtype}{list(array.shape)}"


def _why_not_a_batch(arrays: list[np.ndarray]) -> str:
    first: tuple[int, np.ndarray] | None = None
    for index, array in enumerate(arrays):
        if array.ndim == 0:
            return f"expected a list of sequences, but entry {index} is a single value"
        if array.shape == (0,):
            continue
        first = first or (index, array)
        if array.shape[1:] != first[1].shape[1:]:
            return (
                "expected steps of the same shape in every sequence, but those of sequence "
                f"{first[0]} have shape {list(first[1].shape[1:])} and those of sequence {index} "
                f"have shape {list(array.shape[1:])}"
            )
    return f"expected sequences of one type, got {sorted({str(a.dtype) for a in arrays})}"
