"""Inputs that are like the example, in other sizes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from onnxseq.analysis.roles import LENGTHS_NAME
from onnxseq.convert.torch.arguments import Input, Value

# An input's index and one of its axes. A ragged input has the axes of its padded form.
Slot = tuple[int, int]
Sizes = Mapping[Slot, int]
LONGEST = -1  # The largest value of an input that holds lengths varies as an axis does.
# How lengths fall: in any order, longest first, with none at the full size, or all at it.
Style = Literal["shuffled", "sorted", "loose", "full"]


class Sampler:
    """With `verbatim`, it only repeats the example, for modules that are picky about values."""

    def __init__(self, inputs: Sequence[Input], verbatim: bool = False) -> None:
        self.inputs, self.verbatim = inputs, verbatim
        self.arrays = [
            (pad_sequence(x, True) if isinstance(x, list) else x).numpy()
            for x in (given.example for given in inputs)
        ]
        self.sizes = {
            (i, axis): size for i, x in enumerate(self.arrays) for axis, size in enumerate(x.shape)
        }
        if not verbatim:
            holders = [i for i in range(len(inputs)) if self._holds_lengths(i)]
            self.sizes |= {(i, LONGEST): int(self.arrays[i].max()) for i in holders}

    def sample(
        self,
        sizes: Sizes,
        style: Style = "full",
        batch: Collection[Slot] = (),
        steps: Collection[Slot] = (),
        seed: int = 0,
    ) -> list[Value]:
        """Padding goes along `steps`, and inputs with as many steps get the same lengths."""
        values: list[Value] = []
        for i, example in enumerate(self.arrays):
            rng = np.random.default_rng([seed, i])
            shape = [sizes[i, axis] for axis in range(example.ndim)]
            rows = next((axis for axis in range(len(shape)) if (i, axis) in batch), None)
            if self.inputs[i].ragged:
                real = torch.cat(list(self.inputs[i].example)).numpy()
                x = self._contents(i, real, shape, rng)[0]
                lengths = _lengths(shape[0], shape[1], style if (i, 1) in steps else "full", seed)
                values.append([torch.tensor(row[:n]) for row, n in zip(x, lengths, strict=True)])
                continue
            if (i, LONGEST) in sizes:
                x = _lengths(int(np.prod(shape)), sizes[i, LONGEST], style, seed).reshape(shape)
            else:
                x, padding = self._contents(i, example, shape, rng)
                axes = [axis for axis in range(len(shape)) if (i, axis) in steps]
                if padding is not None and rows is not None:
                    x.flat[-1] = x.flat[0]
                    # Some models take whole rows of padding, and some do not.
                    for axis in axes if seed % 2 else axes[-1:]:
                        lengths = _lengths(shape[rows], shape[axis], style, seed)
                        beyond = np.arange(shape[axis]) >= lengths[:, np.newaxis]
                        np.moveaxis(x, (rows, axis), (0, 1))[beyond] = padding
            values.append(torch.tensor(np.asarray(x, example.dtype)))
        return values

    def _holds_lengths(self, index: int) -> bool:
        x, given = self.arrays[index], self.inputs[index]
        if given.ragged or x.dtype.kind == "b" or x.min() < 0 or x.max() < 1 or (x % 1).any():
            return False
        named = LENGTHS_NAME.search(given.name)
        wider = [other for other in self.arrays if other.ndim > x.ndim]
        fits = any(x.max() in other.shape for other in wider) and (x.max() > 1 or x.ndim < 2)
        return bool(wider and (named or fits))

    def _contents(
        self, index: int, example: np.ndarray, shape: list[int], rng: np.random.Generator
    ) -> tuple[np.ndarray, object]:
        """Values for real steps, and the value that marks padding, if one does."""
        if self.verbatim:
            x = self.arrays[index]
            return x[np.ix_(*(np.arange(n) % m for n, m in zip(shape, x.shape, strict=True)))], None
        seen, is_float = np.unique(example), example.dtype.kind == "f"
        if example.ndim < 2 and not self.inputs[index].ragged:
            return np.asarray(rng.choice(seen, shape)), None
        binary = len(seen) <= 2 and (np.isin(seen, (0, 1)) | (seen < -999)).all()
        if binary and (not is_float or len(seen) == 2 or "mask" in self.inputs[index].name.lower()):
            whole_rows = example[(example == example[..., :1]).all(axis=-1)]
            real = (whole_rows if whole_rows.size else example).flat[0]
            other = seen[seen != real][0] if len(seen) == 2 else not real
            x = np.full(shape, real)
            if sum(size > 1 for size in shape) > 1:
                x.flat[-1] = other  # Some modules skip a mask that hides nothing.
            return x, other
        if is_float:
            finite = seen[np.isfinite(seen)]
            if len(finite) < 3:
                return rng.standard_normal(shape).astype(example.dtype), None
            return rng.choice(finite, shape), None
        # Ids. Padding is the smallest or the largest, where that only ever trails.
        padding = next((v for v in (seen[0], seen[-1]) if _only_trails(example == v)), 0)
        return rng.choice(seen[seen != padding] if len(seen) > 1 else seen, shape), padding


def _only_trails(marks: np.ndarray) -> bool:
    along = (np.diff(marks.astype(int), axis=axis) for axis in range(marks.ndim))
    return marks.sum() > 1 and any(steps.any() and (steps >= 0).all() for steps in along)


def _lengths(count: int, longest: int, style: Style, seed: int) -> np.ndarray:
    if style == "full":
        return np.full(count, longest)
    rng = np.random.default_rng([seed, longest])
    most = max(longest - 2, 1) if style == "loose" else longest
    lengths = rng.integers(1, most + 1, count)
    lengths[count // 2] = most
    return lengths if style == "shuffled" else -np.sort(-lengths)
