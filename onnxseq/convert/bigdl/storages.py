"""Where a BigDL model keeps its numbers: in the model, or in a separate weight file."""

from __future__ import annotations

import hashlib
import math
import struct

import numpy as np

from onnxseq.convert.bigdl.wire import Message
from onnxseq.convert.saved.module import Damaged, view

MAGIC = struct.pack(">i", 3721)

_SIZES, _STRIDES, _OFFSET, _STORAGE, _TENSOR_TYPE = 2, 3, 4, 8, 10  # of BigDLTensor
_DATATYPE, _FLOATS, _DOUBLES, _ID = 1, 2, 3, 9  # of TensorStorage
_DOUBLE = 3  # in the enum DataType
_CHECKSUM_SIZE = 16


class Storages:
    def __init__(self) -> None:
        self._by_id: dict[int, np.ndarray] = {}
        self.incomplete = False

    def add(self, tensor: Message) -> None:
        storage = tensor.message(_STORAGE)
        for number, dtype in ((_FLOATS, "<f4"), (_DOUBLES, "<f8")):
            if number in storage:
                self._by_id.setdefault(storage.integer(_ID), storage.array(number, dtype))

    def add_weight_file(self, content: bytes) -> None:
        if not content.startswith(MAGIC):
            raise Damaged("its weight file is not one of BigDL's")
        body = memoryview(content)[: -_CHECKSUM_SIZE - 4]
        checksum = hashlib.md5(body, usedforsecurity=False).digest()
        if len(body) < 8 or not content.endswith(struct.pack(">i", _CHECKSUM_SIZE) + checksum):
            raise Damaged("its weight file fails its checksum, so it is cut short or damaged")
        position = 8
        for _ in range(struct.unpack_from(">i", body, 4)[0]):
            if position + 12 > len(body):
                raise Damaged("its weight file has fewer storages than it declares")
            key, kind, count = struct.unpack_from(">iii", body, position)
            if kind not in (0, 1):
                raise Damaged("its weight file has a storage that is neither float nor double")
            dtype, start = np.dtype(">f8" if kind else ">f4"), position + 12
            position = start + count * dtype.itemsize
            if not start <= position <= len(body):
                raise Damaged(f"its weight file has no room for a storage of {count:,} numbers")
            self._by_id[key] = np.frombuffer(body, dtype, count, start)

    def tensor(self, tensor: Message) -> np.ndarray:
        """Without its storage, a stand-in of the right shape, so that the tree can be shown."""
        if tensor.integer(_TENSOR_TYPE):
            raise Damaged("it has quantised weights, which are not supported")
        self.add(tensor)
        sizes, storage = tensor.integers(_SIZES), tensor.message(_STORAGE)
        if not sizes or not math.prod(sizes[:32]):
            return np.empty(0, np.float32)
        if (data := self._by_id.get(storage.integer(_ID))) is None:
            self.incomplete = True
            zero = np.zeros(1, "<f8" if storage.integer(_DATATYPE) == _DOUBLE else "<f4")
            return view(zero, 1, sizes, [0] * len(sizes))
        return view(data, tensor.integer(_OFFSET), sizes, tensor.integers(_STRIDES))
