"""Protobuf's wire format, read one message at a time and without copies."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxseq.convert.saved.module import Damaged

_VARINT, _BYTES = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Message:
    """The fields of one message, by number. Those within it are parsed when they are asked for."""

    def __init__(self, data: memoryview) -> None:
        self._fields: dict[int, list[int | memoryview]] = {}
        position = 0
        while position < len(data):
            key, position = _varint(data, position)
            number, kind = key >> 3, key & 7
            value: int | memoryview
            if number <= 0 or kind not in (_VARINT, _BYTES, *_FIXED_SIZES):
                raise Damaged("it has a field that protobuf does not allow")
            if kind == _VARINT:
                value, position = _varint(data, position)
            else:
                count, position = (
                    _varint(data, position) if kind == _BYTES else (_FIXED_SIZES[kind], position)
                )
                if count not in range((left := len(data) - position) + 1):
                    raise Damaged(
                        f"it is cut short or damaged: {count:,} bytes are due, and {left:,} left"
                    )
                value, position = data[position : position + count], position + count
            self._fields.setdefault(number, []).append(value)

    def __contains__(self, number: int) -> bool:
        return number in self._fields

    def integer(self, number: int) -> int:
        return (self.integers(number) or [0])[-1]

    def integers(self, number: int) -> list[int]:
        found: list[int] = []
        for value in self._fields.get(number, ()):
            found += [value] if isinstance(value, int) else _packed(value)
        return found

    def array(self, number: int, dtype: str) -> np.ndarray:
        parts = self._chunks(number)
        data = parts[0] if len(parts) == 1 else b"".join(parts)
        if len(data) % np.dtype(dtype).itemsize:
            raise Damaged("an array ends within a number")
        return np.frombuffer(data, dtype)

    def string(self, number: int) -> str:
        return (self.strings(number) or [""])[-1]

    def strings(self, number: int) -> list[str]:
        return [str(chunk, "utf-8", "surrogateescape") for chunk in self._chunks(number)]

    def message(self, number: int) -> Message:
        return Message((self._chunks(number) or [memoryview(b"")])[-1])

    def messages(self, number: int) -> Iterator[Message]:
        return map(Message, self._chunks(number))

    def mapping(self, number: int) -> dict[str, Message]:
        return {entry.string(1): entry.message(2) for entry in self.messages(number)}

    def _chunks(self, number: int) -> list[memoryview]:
        values = self._fields.get(number, [])
        chunks = [value for value in values if isinstance(value, memoryview)]
        if len(chunks) != len(values):
            raise Damaged("a field has the wrong type")
        return chunks


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    """A signed 64-bit number, and the position after it."""
    value = 0
    for count, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return (value + 2**63) % 2**64 - 2**63, position + count + 1
    raise Damaged("it is cut short or damaged: a number does not end")


def _packed(data: memoryview) -> Iterator[int]:
    position = 0
    while position < len(data):
        value, position = _varint(data, position)
        yield value
