"""Cuts whole data sets into batches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxseq.errors import InputError
from onnxseq.model.signature import Signature, leaves
from onnxseq.ragged import unchecked
from onnxseq.runtime.feeds import Feeds, flatten


class Examples(ABC):
    size: int

    @abstractmethod
    def batch(self, chosen: np.ndarray) -> Feeds: ...

    def batches(self, order: np.ndarray, batch_size: int, skip: int = 0) -> Iterator[Feeds]:
        for start in range(skip * batch_size, self.size, batch_size):
            yield self.batch(order[start : start + batch_size])


class DataSet(Examples):
    """Each argument has one entry per example, along its first axis."""

    def __init__(self, signature: Signature, args: Sequence[Any]) -> None:
        feeds = flatten(signature, args)
        self._ports = list(leaves(signature.inputs))
        self._columns: list[Any] = [
            unchecked(feeds[port.name], feeds[port.lengths]) if port.ragged else feeds[port.name]
            for port in self._ports
        ]
        sizes = {
            port.name: len(column) if port.ragged or np.ndim(column) else 0
            for port, column in zip(self._ports, self._columns, strict=True)
        }
        if len(set(sizes.values())) != 1 or 0 in sizes.values():
            raise InputError(
                f"expected the same number of examples, at least 1, in each input, got {sizes}"
            )
        self.size = next(iter(sizes.values()))

    def batch(self, chosen: np.ndarray) -> Feeds:
        feeds = {}
        for port, column in zip(self._ports, self._columns, strict=True):
            if port.ragged:
                feeds[port.name] = np.concatenate([column[i] for i in chosen.tolist()])
                feeds[port.lengths] = column.lengths[chosen]
            else:
                feeds[port.name] = column[chosen]
        return feeds
