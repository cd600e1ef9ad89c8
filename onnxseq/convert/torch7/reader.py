"""The `.t7` format, binary and ASCII, as Python values. Nothing in a file is ever run."""

from __future__ import annotations

import codecs
import re
import struct
import warnings
from collections.abc import Generator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxseq.convert.saved.module import MAX_RANK, Damaged, view

# A graph is saved as a chain of nodes within nodes, so real files nest by the thousand.
MAX_DEPTH = 100_000

_NIL, _NUMBER, _STRING, _TABLE, _OBJECT, _BOOLEAN, _FUNCTION, *_SHARED_FUNCTIONS = range(9)
_ARRAY = re.compile(
    r"torch\.(?:Cuda|Cl)?(Byte|Char|Short|Int|Long|Half|Float|Double|)(Tensor|Storage)"
)
_ELEMENTS = {
    "Byte": "u1",
    "Char": "i1",
    "Short": "<i2",
    "Int": "<i4",
    "Long": "<i8",
    "Half": "<f2",
    "Float": "<f4",
    "Double": "<f8",
    "": "<f4",
}
_ASCII = re.compile(rb"(\xef\xbb\xbf)?[34]\r?\n1\r?\n")


class Table(dict[Any, Any]):
    """A Lua table. It can be a key of another, and can contain itself."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def sequence(self) -> list[Any]:
        """The values at 1, 2, 3 and on."""
        items: list[Any] = []
        while len(items) + 1 in self:
            items.append(self[len(items) + 1])
        return items


@dataclass(eq=False, repr=False)
class Object:
    kind: str
    fields: Table


class Function:
    """Stands for a function, whose code is skipped."""


def recognises(head: bytes) -> bool:
    return head[:4] in (b"\3\0\0\0", b"\4\0\0\0") or is_ascii(head)


def is_ascii(head: bytes) -> bool:
    return bool(_ASCII.match(head))


def read(content: bytes) -> Any:
    if is_ascii(content):
        return _Reader(_Text(content)).read()
    try:
        return _Reader(_Binary(content, "<i8")).read()
    except Damaged as damage:
        # A long has 4 bytes on Windows and 32-bit machines, and the file does not say.
        with suppress(Damaged):
            value = _Reader(stream := _Binary(content, "<i4")).read()
            if stream.position == len(content):
                return value
        raise damage


class _Binary:
    def __init__(self, content: bytes, long: str) -> None:
        self.content, self.position, self.long = content, 0, long

    def take(self, count: int) -> int:
        """Passes over `count` bytes, and returns where they start."""
        start, left = self.position, len(self.content) - self.position
        if not 0 <= count <= left:
            raise Damaged(f"it is cut short or damaged: {count:,} bytes are due, and {left:,} left")
        self.position += count
        return start

    def integer(self) -> int:
        return struct.unpack_from("<i", self.content, self.take(4))[0]

    def number(self) -> float:
        return struct.unpack_from("<d", self.content, self.take(8))[0]

    def array(self, dtype: str, count: int) -> np.ndarray:
        element = np.dtype(self.long if dtype == "<i8" else dtype)
        return np.frombuffer(self.content, element, count, self.take(count * element.itemsize))

    def string(self) -> str:
        return self.array("u1", self.integer()).tobytes().decode("utf-8", "surrogateescape")


class _Text(_Binary):
    def __init__(self, content: bytes) -> None:
        content = content.removeprefix(codecs.BOM_UTF8)
        if content[1:3] == b"\r\n":  # Copied as text on Windows, which changed the strings too.
            content = content.replace(b"\r\n", b"\n")
        super().__init__(content, "<i8")

    def _line(self) -> bytes:
        # Without its newline, the last number could have lost digits.
        if (end := self.content.find(b"\n", self.position)) < 0:
            raise Damaged("it is cut short")
        return self.content[self.take(end + 1 - self.position) : end]

    def _scalar(self, kind: type) -> Any:
        line = self._line()
        try:
            return kind(line)
        except ValueError:
            raise Damaged(f"expected a number, got {line[:20]!r}") from None

    def integer(self) -> int:
        return self._scalar(int)

    def number(self) -> float:
        return self._scalar(float)

    def array(self, dtype: str, count: int) -> np.ndarray:
        if count == 0:
            return np.empty(0, dtype)
        if np.dtype(dtype).itemsize == 1:
            raw = super().array(dtype, count)
            if self._line().strip():
                raise Damaged("a string is longer than it declares")
            return raw
        line = self._line()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", DeprecationWarning)  # Older numpy only warns.
                values = np.fromstring(line, dtype, sep=" ")
        except (ValueError, DeprecationWarning):
            raise Damaged("an array holds something that is not a number") from None
        if len(values) != count:
            raise Damaged(f"an array declares {count:,} numbers, and has {len(values):,}")
        return values


_Nested = Generator[None, Any, Any]  # Yields to be sent the next value in the file.


class _Reader:
    def __init__(self, stream: _Binary) -> None:
        self._stream = stream
        self._seen: dict[int, Any] = {}

    def read(self) -> Any:
        try:
            return self._read()
        except Damaged as damage:
            raise Damaged(f"{damage} (at byte {self._stream.position:,})") from None
        finally:
            self._seen.clear()

    def _read(self) -> Any:
        """Keeps its own stack, since Python's is too short for a graph."""
        stack, value = [self._value()], None
        while stack:
            try:
                stack[-1].send(value)
            except StopIteration as done:
                stack.pop()
                value = done.value
                continue
            if len(stack) == MAX_DEPTH:
                raise Damaged(f"values nest more than {MAX_DEPTH:,} deep")
            stack.append(self._value())
            value = None
        return value

    def _value(self) -> _Nested:
        stream = self._stream
        tag = stream.integer()
        if tag == _NIL:
            return None
        if tag == _NUMBER:
            number = stream.number()
            return int(number) if number.is_integer() and abs(number) <= 2**53 else number
        if tag == _STRING:
            return stream.string()
        if tag == _BOOLEAN:
            return stream.integer() == 1
        if tag == _FUNCTION:
            return (yield from self._function(Function()))
        if tag not in (_TABLE, _OBJECT, *_SHARED_FUNCTIONS):
            raise Damaged(f"a value has the unknown type {tag}")
        if (index := stream.integer()) in self._seen:
            return self._seen[index]
        if tag == _OBJECT:
            return (yield from self._object(index))
        if tag != _TABLE:
            return (yield from self._function(self._seen.setdefault(index, Function())))
        table = self._seen[index] = Table()
        if (count := stream.integer()) < 0:
            raise Damaged(f"a table declares {count} entries")
        for _ in range(count):
            key = yield
            # In Python, True would replace 1, and an array is no key at all.
            table[(id(key),) if isinstance(key, bool | np.ndarray) else key] = yield
        return table

    def _function(self, function: Function) -> _Nested:
        self._stream.string()
        yield  # its upvalues
        return function

    def _object(self, index: int) -> _Nested:
        kind = self._stream.string()
        if re.fullmatch(r"V \d+", kind):
            kind = self._stream.string()
        if not (array := _ARRAY.fullmatch(kind)):
            found = self._seen[index] = Object(kind, Table())
            if isinstance(body := (yield), Table):
                found.fields = body
            return found
        dtype = _ELEMENTS[array[1]]
        if array[2] == "Storage":
            self._seen[index] = self._stream.array(dtype, self._longs(1)[0])
            return self._seen[index]
        if not 0 <= (rank := self._stream.integer()) <= MAX_RANK:
            raise Damaged(f"a tensor has rank {rank}, and the limit is {MAX_RANK}")
        sizes, strides, (offset,) = self._longs(rank), self._longs(rank), self._longs(1)
        storage = yield
        if rank == 0 or 0 in sizes:
            self._seen[index] = np.empty(0, dtype)
        elif isinstance(storage, np.ndarray) and storage.strides == (storage.itemsize,):
            self._seen[index] = view(storage, offset, sizes, strides)
        else:
            raise Damaged("a tensor has no storage")
        return self._seen[index]

    def _longs(self, count: int) -> list[int]:
        return self._stream.array("<i8", count).tolist()
