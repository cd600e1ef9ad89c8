"""`flatten` and `unflatten`, prepared for one signature. At batch 1 their microseconds count."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from onnxseq.model.signature import Fixed, Named, Port, Signature, Tree
from onnxseq.ragged import Ragged, unchecked
from onnxseq.runtime.feeds import Feeds, flatten, unflatten

# Adds a value to the feeds and says so, if it needs neither a conversion nor an error.
Taker = Callable[[Any, Feeds], bool]


def flattener(signature: Signature) -> Callable[[Sequence[Any], Mapping[str, Any]], Feeds]:
    take = _taker(tuple(signature.inputs))

    def flatten_call(args: Sequence[Any], named: Mapping[str, Any]) -> Feeds:
        feeds: Feeds = {}
        return feeds if not named and take(args, feeds) else flatten(signature, args, named)

    return flatten_call


def unflattener(tree: Tree, names: Sequence[str]) -> Callable[[Sequence[Any]], Any]:
    """For results that come in the order of `names`."""
    if isinstance(tree, Fixed | Named):
        return lambda results: unflatten(tree, dict(zip(names, results, strict=True)))
    if isinstance(tree, Port):
        values, lengths = names.index(tree.name), names.index(tree.names[-1])
        if tree.ragged:
            return lambda results: unchecked(results[values], results[lengths])
        return itemgetter(values)
    plain = [names.index(e.name) for e in tree if isinstance(e, Port) and not e.ragged]
    if len(plain) == len(tree) > 1:
        return itemgetter(*plain)
    parts = [unflattener(entry, names) for entry in tree]
    return lambda results: tuple([part(results) for part in parts])


def _taker(tree: Tree) -> Taker:
    if isinstance(tree, Fixed):
        return lambda value, feeds: False
    if isinstance(tree, Port):
        return _batch_taker(tree) if tree.ragged else _array_taker(tree)
    takers = list(enumerate(map(_taker, tree)))

    def take(value: Any, feeds: Feeds) -> bool:
        if type(value) is not tuple or len(value) != len(takers):
            return False
        for index, take_entry in takers:  # noqa: SIM110 (a generator takes twice as long)
            if not take_entry(value[index], feeds):
                return False
        return True

    return take


def _array_taker(port: Port) -> Taker:
    name, dtype = port.name, port.dtype

    def take(value: Any, feeds: Feeds) -> bool:
        feeds[name] = value
        return type(value) is np.ndarray and value.dtype is dtype and value.size > 0

    return take


def _batch_taker(port: Port) -> Taker:
    take_values, lengths = _array_taker(port), port.lengths

    def take(value: Any, feeds: Feeds) -> bool:
        if type(value) is Ragged:
            feeds[lengths] = value.lengths
            return take_values(value.values, feeds)
        if type(value) is list and len(value) == 1 and take_values(value[0], feeds):
            feeds[lengths] = np.array(value[0].shape[:1], np.int64)
            return value[0].ndim > 0
        return False

    return take
