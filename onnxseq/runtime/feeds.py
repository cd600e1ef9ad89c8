"""From what users pass to what a graph takes, and back."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from onnxseq import arrow_lists
from onnxseq.errors import Error, InputError
from onnxseq.model.signature import Fixed, Named, Port, Signature, Tree, leaves
from onnxseq.ragged import Ragged, as_array, describe, unchecked

Feeds = dict[str, Any]


def flatten(signature: Signature, args: Sequence[Any], named: Mapping[str, Any] = {}) -> Feeds:
    """The feeds for `args` by position, then for the remaining inputs by name."""
    feeds: Feeds = {}
    if len(args) == len(signature.inputs) and not named:
        for tree, value in zip(signature.inputs, args, strict=True):
            _add(feeds, signature, tree, value)
        return feeds
    remaining: dict[str, Tree] = {}
    for position, tree in list(enumerate(signature.inputs))[len(args) :]:
        keyword = signature.inputs.names[position] if isinstance(signature.inputs, Named) else ""
        remaining |= {keyword: tree} if keyword in named else {p.name: p for p in leaves(tree)}
    if len(args) > len(signature.inputs) or remaining.keys() != named.keys():
        names = ", ".join(port.name for port in leaves(signature.inputs))
        raise InputError(
            f"expected {len(signature.inputs)} argument(s), for the inputs {names}, got {len(args)}"
            + (f" and the names {', '.join(named)}" if named else "")
        )
    for tree, value in zip(signature.inputs, args, strict=False):
        _add(feeds, signature, tree, value)
    for name, tree in remaining.items():
        _add(feeds, signature, tree, named[name])
    return feeds


def sample_feeds(signature: Signature, args: tuple[Any, ...] | Mapping[str, Any]) -> Feeds:
    """The checked feeds for sample inputs, given as a tuple or by name."""
    if not isinstance(args, tuple | Mapping):
        raise Error(f"expected the inputs as a tuple, such as (x,), got {type(args).__name__}")
    feeds = flatten(signature, (), args) if isinstance(args, Mapping) else flatten(signature, args)
    check_feeds(signature, feeds)
    return feeds


def unflatten(tree: Tree, tensors: Mapping[str, Any]) -> Any:
    if isinstance(tree, Port):
        values = tensors[tree.name]
        return unchecked(values, tensors[tree.lengths]) if tree.ragged else values
    if isinstance(tree, Fixed):
        return tree.value
    entries = tuple(unflatten(entry, tensors) for entry in tree)
    if not isinstance(tree, Named):
        return entries
    if tree.is_tuple:
        return _tuple_type(tree.names)(*entries)
    return dict(zip(tree.names, entries, strict=True))


@cache
def _tuple_type(names: tuple[str, ...]) -> Any:
    return namedtuple("Outputs", names, rename=True)


def check_feeds(signature: Signature, feeds: Mapping[str, Any]) -> None:
    """Holds flat feeds to the types and shapes that the model declares."""
    for port in signature.input_tensors:
        if port.name not in feeds:
            raise InputError(f"input {port.name}: expected {port}, got nothing")
        array = feeds[port.name]
        if port.dtype is None or not isinstance(array, np.ndarray):
            continue
        same_type = array.dtype == port.dtype or (
            port.dtype.kind == "O" and array.dtype.kind == "U"
        )
        same_shape = port.shape is None or (
            array.ndim == len(port.shape)
            and all(d == n for d, n in zip(port.shape, array.shape, strict=True) if type(d) is int)
        )
        if not (same_type and same_shape):
            raise InputError(f"input {port.name}: expected {port}, got {describe(array)}")


def summarise(signature: Signature, feeds: Mapping[str, Any]) -> str:
    """What came, for an error message."""
    lengths = {port.lengths for port in leaves(signature.inputs) if port.ragged}
    parts = []
    for name, array in feeds.items():
        if not isinstance(array, np.ndarray):
            parts.append(f"{name}: {type(array).__name__}")
        elif name in lengths and 0 < array.size <= 16:
            parts.append(f"{name} = {array.tolist()}")
        elif array.dtype.kind in "iu" and array.size:
            parts.append(f"{name}: {describe(array)} from {array.min()} to {array.max()}")
        else:
            parts.append(f"{name}: {describe(array)}")
    return ", ".join(parts)


def convert(port: Port, array: np.ndarray) -> np.ndarray:
    """`array` in the port's type, if that changes no value by more than rounding."""
    wanted, kind = port.dtype, array.dtype.kind
    if wanted is None or array.dtype == wanted:
        return array
    if array.size == 0 and array.dtype != np.float16:
        return np.empty(array.shape, wanted)
    problem = f"input {port.name}: expected {port}, got {describe(array)}"
    if array.dtype == np.float16:
        raise InputError(f"{problem}. float16 is not supported: convert it to {wanted}")
    if wanted.kind == "O" and kind == "U":
        return array.astype(object)
    if kind not in "biuf" or wanted.kind == "O":
        raise InputError(problem)
    with np.errstate(all="ignore"):
        converted = array.astype(wanted)
    lost = converted != array if wanted.kind in "biu" else np.isinf(converted) & ~np.isinf(array)
    if lost.any():
        raise InputError(f"{problem} with the value {array[lost][0]}, which {wanted} cannot hold")
    return converted


def _add(feeds: Feeds, signature: Signature, tree: Tree, value: Any) -> None:
    if isinstance(tree, Fixed):
        if not (np.isscalar(value) or value is None) or value != tree.value:
            got = repr(value) if np.isscalar(value) or value is None else type(value).__name__
            raise InputError(f"expected {tree.value!r}, which was built in at export, got {got}")
    elif isinstance(tree, Named) and isinstance(value, Mapping):
        entries = dict(zip(tree.names, tree, strict=True))
        needed = {name for name, entry in entries.items() if any(leaves(entry))}
        if not needed <= value.keys() <= entries.keys():
            raise InputError(f"expected a dict with the keys {list(entries)}, got {list(value)}")
        for name, item in value.items():
            _add(feeds, signature, entries[name], item)
    elif not isinstance(tree, Port):
        if not isinstance(value, tuple | list | Ragged) or len(value) != len(tree):
            names = ", ".join(port.name for port in leaves(tree))
            got = f"{len(value)}" if isinstance(value, tuple | list) else type(value).__name__
            raise InputError(f"expected a table of {len(tree)} entries ({names}), got {got}")
        for entry, item in zip(tree, value, strict=True):
            _add(feeds, signature, entry, item)
    elif tree.ragged:
        batch = value if isinstance(value, Ragged) else _as_batch(tree, value)
        feeds[tree.name] = _shape_empty(signature, tree, convert(tree, batch.values))
        feeds[tree.lengths] = batch.lengths
    elif tree.dtype is None:
        feeds[tree.name] = value
    elif isinstance(value, Ragged):
        raise InputError(f"input {tree.name}: expected {tree}, got a ragged batch")
    else:
        feeds[tree.name] = _shape_empty(signature, tree, convert(tree, _as_tensor(tree, value)))


def _as_tensor(port: Port, value: Any) -> np.ndarray:
    if not arrow_lists.is_arrow(value):
        return as_array(value, f"input {port.name}")
    try:
        return arrow_lists.to_numpy(value, ragged=False)[0]
    except InputError as error:
        raise InputError(f"input {port.name}: {error}") from None


def _as_batch(port: Port, value: Any) -> Ragged:
    build: Callable[[Any], Ragged] = Ragged.from_sequences
    if isinstance(value, list | tuple):
        if len(value) == 1 and type(only := value[0]) is np.ndarray and only.ndim:
            return unchecked(only, np.array([len(only)], np.int64))
    elif arrow_lists.is_arrow(value):
        build = Ragged.from_arrow
    elif getattr(value, "is_nested", False):
        build = Ragged.from_torch
    else:
        value = as_array(value, f"input {port.name}")
        is_batch = value.ndim == 1 if value.dtype == object else value.ndim > len(port.shape or [0])
        if not is_batch:
            raise InputError(
                f"input {port.name}: expected a list of sequences or a Ragged, {port}, "
                f"got {describe(value)}. For a batch of one, pass [sequence]"
            )
    try:
        return build(value)
    except InputError as error:
        raise InputError(f"input {port.name}: {error}") from None


def _shape_empty(signature: Signature, port: Port, array: np.ndarray) -> np.ndarray:
    """A bare [] takes the shape of its rows from the model."""
    if array.size or not port.shape or any(array.shape) or array.ndim > len(port.shape):
        return array
    if array.ndim > 1 and not port.ragged:
        return array
    ample = signature.ample_sizes
    return array.reshape(
        0, *(d if isinstance(d, int) else ample.get(str(d), 0) for d in port.shape[1:])
    )
