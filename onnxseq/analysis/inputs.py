"""The one generator of inputs: seeded, for any model, following what each input is for."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxseq.analysis.roles import COUNTS, DATA, LENGTHS, MASK, Role
from onnxseq.errors import Error
from onnxseq.model.signature import Signature
from onnxseq.runtime.feeds import Feeds

_LONG = 200  # steps, which no sentence exceeds
_INNER = 6  # The size of an axis within each step, such as a sentence's words in a document.
MAX_ELEMENTS = 2**27
_WORDS = ("the", "quick", "brown", "fox", "jumps", "over", "a", "lazy", "dog")


class CannotGenerate(Error):
    """An input is no tensor of a known rank, or would be too large."""


def generate(signature: Signature, roles: Sequence[Role], lengths: list[int], seed: int) -> Feeds:
    """Inputs for a batch of sequences with these lengths, padded if the model takes them so."""
    rng, feeds = np.random.default_rng(seed), {}
    ample = signature.ample_sizes
    windows = [ample.get(str(symbol), 0) for symbol in _batch_symbols(signature, roles)]
    if lengths and (missing := max(windows, default=0) - len(lengths)) > 0:
        _check_size("the batch", [missing, max(lengths)])
        lengths = lengths + lengths[-1:] * missing
    longest, fitted = max(lengths, default=0), _fitted(lengths, roles)
    inner_axis, inner = _inner_axis(roles)
    for role in roles:
        port = role.port
        if port.dtype is None or port.shape is None:
            raise CannotGenerate(
                f"cannot generate input {port.name}, which is {port}: give sample inputs"
            )
        shape = []
        for axis, dim in enumerate(port.shape):
            if isinstance(dim, int):
                shape.append(dim)
            elif axis == role.cache_axis:
                shape.append(0)
            elif axis == role.batch_axis:
                shape.append(sum(lengths) if port.ragged else len(lengths))
            elif signature.built_here or port.ragged:
                shape.append(ample.get(str(dim), 0) + (2, 1, 3, 5, 4)[seed % 5])
            else:
                shape.append(inner if axis == inner_axis else longest)
        _check_size(f"input {port.name}", shape)
        if port.ragged:
            feeds[port.lengths] = np.array(lengths, np.int64)
        if role.kind == LENGTHS:
            array = np.resize(fitted, shape)
        elif role.kind == COUNTS:
            array = rng.integers(1, inner + 1, shape)
        else:
            array = fill(role, shape, rng)
        feeds[port.name] = array = np.asarray(array).astype(port.dtype)
        if role.padding is not None:
            pad_rows(role.rows(array), fitted, role.padding)
    return feeds


def pad_rows(rows: np.ndarray, lengths: np.ndarray, padding: float) -> None:
    """Marks what lies beyond each length, in a view as `[batch, steps, ...]`."""
    rows[np.arange(rows.shape[1]) >= np.resize(lengths, (len(rows), 1))] = padding


def remasked(roles: Sequence[Role], feeds: Feeds, how: str) -> Feeds | None:
    """A batch that is padded on the right, padded in another way. None if that changes nothing."""
    changed = dict(feeds)
    for role in (role for role in roles if role.padding is not None):
        changed[role.port.name] = feeds[role.port.name].copy()
        rows, real = role.rows(changed[role.port.name]), role.real(feeds[role.port.name])
        if how == "left padding":
            rows[:] = rows[:, ::-1].copy()
        elif how == "holes":
            # The longest row stays whole, for models that count it and expect all the steps.
            others = np.arange(len(rows)) != real.sum(1).argmax()
            rows[others | (len(rows) == 1), 1::3] = role.padding
        elif how == "an empty row":
            rows[-1] = role.padding
        elif how == "a soft mask" and role.kind == MASK and rows.dtype.kind == "f":
            rows[:, 1::3] = 0.4
    return None if all(np.array_equal(changed[name], feeds[name]) for name in feeds) else changed


def with_past(roles: Sequence[Role], feeds: Feeds, steps: int) -> Feeds | None:
    """The batch after that many earlier steps, some of them padding. None without a cache."""
    rng, changed = np.random.default_rng(steps), dict(feeds)
    for role in roles:
        name, shape = role.port.name, list(feeds[role.port.name].shape)
        is_mask = role.kind == MASK and "encoder" not in name.lower()
        if (axis := role.grid[1] if is_mask else role.cache_axis) is not None:
            shape[axis] = steps
            earlier = fill(role, shape, rng).astype(feeds[name].dtype)
            if is_mask:
                role.rows(earlier)[1::2, : steps // 2] = role.padding
            changed[name] = np.concatenate([earlier, feeds[name]], axis)
    return changed if any(role.cache_axis is not None for role in roles) else None


def _inner_axis(roles: Sequence[Role]) -> tuple[int | None, int]:
    """The axis that an input of counts measures, which is the one after its own, and its size."""
    axis = next((len(role.port.shape or ()) for role in roles if role.kind == COUNTS), None)
    sizes = [size for role in roles if axis for size in (role.port.shape or ())[axis : axis + 1]]
    return axis, min((size for size in sizes if isinstance(size, int)), default=_INNER)


def _batch_symbols(signature: Signature, roles: Sequence[Role]) -> list[int | str | None]:
    lengths = (signature.tensors[role.port.lengths] for role in roles if role.port.ragged)
    return [port.shape[0] for port in lengths if port.shape]


def _fitted(lengths: list[int], roles: Sequence[Role]) -> np.ndarray:
    """The lengths, cut to a time axis whose size is fixed."""
    data = [role for role in roles if role.kind == DATA and len(role.port.shape or ()) > 1]
    if not data or any(role.time_axes() or role.port.ragged for role in data):
        return np.array(lengths, np.int64)
    steps = (data[0].port.shape or ())[0 if data[0].batch_axis == 1 else 1]
    return np.minimum(np.array(lengths, np.int64), steps if isinstance(steps, int) else _LONG)


def fill(role: Role, shape: list[int], rng: np.random.Generator) -> np.ndarray:
    """What real steps hold."""
    assert role.port.dtype is not None
    kind = role.port.dtype.kind
    if role.values is not None:
        return rng.choice(role.values, shape)
    if role.kind == MASK:
        return np.full(shape, role.real_value)
    if role.setting is not None:
        return np.full(shape, role.setting)
    if kind == "O":
        texts = [" ".join(rng.choice(_WORDS, rng.integers(1, 9))) for _ in range(math.prod(shape))]
        return np.array(texts, object).reshape(shape)
    if role.id_limit is not None:
        # Id 0 is padding to many models, and out of range to those that count from 1.
        ids = rng.integers(int(role.id_limit > 2), max(role.id_limit, 1), shape)
        return np.where(ids == role.padding, ids - 1 if role.padding else role.id_limit - 1, ids)
    return rng.integers(0, 2, shape) if kind in "biu" else rng.standard_normal(shape)


def _check_size(what: str, shape: list[int]) -> None:
    if math.prod(shape) > MAX_ELEMENTS:
        raise CannotGenerate(
            f"{what} would be generated in shape {shape}, which is too large: give sample inputs"
        )


def sentence_lengths(signature: Signature, count: int, seed: int) -> list[int]:
    """Lengths spread like those of English sentences: 12 on average, with a long tail."""
    _check_size("the batch", [count, _LONG])
    lengths = np.random.default_rng(seed).gamma(1.3, 9, count).astype(int) + 1
    return np.maximum(lengths, signature.ample_sizes.get("steps", 0)).tolist()
