"""What each input is for where there is no graph to read, only an example; and more like it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from onnxseq.analysis.dataflow import SHUT
from onnxseq.analysis.inputs import fill, pad_rows
from onnxseq.analysis.roles import LENGTHS, LENGTHS_NAME, MASK, Role
from onnxseq.model.signature import Port
from onnxseq.runtime.feeds import Feeds

# An input's index and one of its axes. A ragged input has the axes of its padded form.
Slot = tuple[int, int]
Sizes = Mapping[Slot, int]
LONGEST = -1  # The largest value of an input that holds lengths varies as an axis does.
# How lengths fall: in any order, longest first, with none at the full size, all at it, or one at 0.
Style = Literal["shuffled", "sorted", "loose", "full", "an empty row"]


class Example:
    """With `verbatim`, it only repeats itself, for models that are picky about values."""

    def __init__(self, ports: Sequence[Port], feeds: Feeds, verbatim: bool = False) -> None:
        self.ports, self.feeds, self.verbatim = ports, feeds, verbatim
        shapes = [_padded_shape(port, feeds) for port in ports]
        self.roles = [
            Role(port, None) if verbatim else _role(port, feeds[port.name], shapes)
            for port in (Port(p.name, feeds[p.name].dtype, None, p.ragged) for p in ports)
        ]
        self.sizes = {(i, axis): n for i, own in enumerate(shapes) for axis, n in enumerate(own)}
        self.joined = _joined(self.roles, feeds)
        for i, j in self.joined.items():
            self.roles[j] = replace(self.roles[j], kind=LENGTHS)
            self.roles[i] = Role(self.roles[i].port, None, values=np.unique(feeds[ports[i].name]))
        for i, role in enumerate(self.roles):
            if role.kind == LENGTHS:
                self.sizes[i, LONGEST] = int(feeds[role.port.name].max())

    def resized(
        self,
        sizes: Sizes,
        style: Style = "full",
        batch: Collection[Slot] = (),
        steps: Collection[Slot] = (),
        seed: int = 0,
    ) -> Feeds:
        """Padding goes along `steps`, and inputs with as many steps get the same lengths."""
        feeds = {}
        for i, role in enumerate(self.roles):
            port, example = role.port, self.feeds[role.port.name]
            shape = [sizes[i, axis] for axis in range(example.ndim + port.ragged)]
            rows = next((axis for axis in range(len(shape)) if (i, axis) in batch), None)
            if port.ragged:
                lengths = _lengths(shape[0], shape[1], style if (i, 1) in steps else "full", seed)
                feeds[port.lengths], shape = lengths, [int(lengths.sum()), *shape[2:]]
            if (j := self.joined.get(i)) is not None:
                shape = [int(_lengths(sizes[j, 0], sizes[j, LONGEST], style, seed).sum())]
            if self.verbatim:
                indices = (np.arange(n) % m for n, m in zip(shape, example.shape, strict=True))
                x = example[np.ix_(*indices)]
            elif role.kind == LENGTHS:
                x = _lengths(int(np.prod(shape)), sizes[i, LONGEST], style, seed).reshape(shape)
            else:
                x = np.asarray(fill(role, shape, np.random.default_rng([seed, i])), example.dtype)
            if role.padding is not None and rows is not None:
                axes = [axis for axis in range(len(shape)) if (i, axis) in steps]
                # Some models take whole rows of padding, and some do not.
                for axis in axes if seed % 2 else axes[-1:]:
                    lengths = _lengths(shape[rows], shape[axis], style, seed)
                    pad_rows(np.moveaxis(x, (rows, axis), (0, 1)), lengths, role.padding)
            elif role.kind == MASK and x.size > max(shape):
                x.flat[-1] = role.padding  # Some models skip a mask that hides nothing.
            feeds[port.name] = np.asarray(x, example.dtype)
        return {name: feeds[name] for name in self.feeds}


def _padded_shape(port: Port, feeds: Feeds) -> tuple[int, ...]:
    shape = feeds[port.name].shape
    if not port.ragged:
        return shape
    return (len(feeds[port.lengths]), int(feeds[port.lengths].max()), *shape[1:])


def _joined(roles: Sequence[Role], feeds: Feeds) -> dict[int, int]:
    """For labels that lie end to end, as CTC's targets may, the input that has their lengths."""
    vectors = {i: feeds[r.port.name] for i, r in enumerate(roles) if not r.port.ragged}
    vectors = {i: x for i, x in vectors.items() if x.ndim == 1 and x.dtype.kind in "iu"}
    return {
        i: j
        for i, labels in vectors.items()
        for j, lengths in vectors.items()
        if lengths.min() >= 0 and len(lengths) < lengths.sum() == len(labels)
    }


def _role(port: Port, x: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> Role:
    seen, is_float = np.unique(x), x.dtype.kind == "f"
    role = Role(port, None, values=seen)
    if not port.ragged and _holds_lengths(port.name, x, shapes):
        return replace(role, kind=LENGTHS)
    if x.ndim < 2 and not port.ragged:
        return role
    is_binary = len(seen) <= 2 and (np.isin(seen, (0, 1)) | (seen <= SHUT)).all()
    is_named = "mask" in port.name.lower()
    if is_binary and not port.ragged and (not is_float or len(seen) == 2 or is_named):
        whole_rows = x[(x == x[..., :1]).all(axis=-1)]
        real = (whole_rows if whole_rows.size else x).flat[0]
        padding = next(iter(seen[seen != real]), not real)
        return replace(role, kind=MASK, padding=float(padding), values=np.array([real]))
    if is_float:
        finite = seen[np.isfinite(seen)]
        return replace(role, values=finite if len(finite) > 2 else None)
    if port.ragged:
        return role
    # Ids. Padding is the smallest or the largest, where that only ever trails.
    padding = next((int(v) for v in (seen[0], seen[-1]) if _only_trails(x == v)), 0)
    return replace(role, padding=padding, values=seen[seen != padding] if seen[1:].size else seen)


def _holds_lengths(name: str, x: np.ndarray, shapes: Sequence[tuple[int, ...]]) -> bool:
    if x.dtype.kind == "b" or x.min() < 0 or x.max() < 1 or (x % 1).any():
        return False
    wider = [shape for shape in shapes if len(shape) > x.ndim]
    fits = any(x.max() in shape for shape in wider) and (x.max() > 1 or x.ndim < 2)
    return bool(wider and (LENGTHS_NAME.search(name) or fits))


def _only_trails(marks: np.ndarray) -> bool:
    along: Iterator[np.ndarray] = (np.diff(marks.astype(int), axis=k) for k in range(marks.ndim))
    return marks.sum() > 1 and any(steps.any() and (steps >= 0).all() for steps in along)


def _lengths(count: int, longest: int, style: Style, seed: int) -> np.ndarray:
    if style == "full" or not count * longest:
        return np.full(count, longest)
    rng = np.random.default_rng([seed, longest])
    most = max(longest - 2, 1) if style == "loose" else longest
    lengths = rng.integers(1, most + 1, count)
    lengths[-1] *= style != "an empty row"
    lengths[(count - 1) // 2] = most
    return lengths if style == "shuffled" else -np.sort(-lengths)
