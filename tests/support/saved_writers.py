"""Writes Torch7 and BigDL files, for models that the recorded cases lack."""

import struct
from dataclasses import dataclass

import numpy as np

_ELEMENTS = {"float32": "Float", "float64": "Double", "int64": "Long"}


@dataclass(eq=False)
class Lua:
    kind: str
    fields: dict


@dataclass(eq=False)
class Tensor:
    """Declares whatever it is told to. A plain array is a contiguous tensor of its own."""

    storage: np.ndarray
    sizes: tuple
    strides: tuple
    offset: int = 1


@dataclass(eq=False)
class Storage:
    values: list


@dataclass(eq=False)
class Function:
    tag: int


def lua(kind, /, *modules, **fields):
    fields |= {"modules": list(modules)} if modules else {}
    return Lua(kind if "." in kind else f"nn.{kind}", fields)


def write_t7(path, value, *, cuda=False, long="<i8"):
    seen = {}

    def integer(number):
        file.write(struct.pack("<i", number))

    def string(text):
        integer(len(text.encode()))
        file.write(text.encode())

    def longs(*numbers):
        file.write(np.array(numbers, long).tobytes())

    def is_new(tag, item, role=""):
        new = (id(item), role) not in seen
        integer(tag)
        integer(seen.setdefault((id(item), role), (len(seen) + 1, item))[0])
        return new

    def begin_array(array, role):
        element = _ELEMENTS[array.dtype.name]
        string("V 1")
        string(f"torch.{'Cuda' if cuda and element == 'Float' else element}{role}")

    def storage(array):
        if is_new(4, array, "storage"):
            begin_array(array, "Storage")
            longs(array.size)
            file.write(np.ascontiguousarray(array, long if array.dtype == "int64" else None).data)

    def tensor(item):
        if isinstance(item, np.ndarray):
            strides = [int(np.prod(item.shape[axis + 1 :])) for axis in range(item.ndim)]
            item = Tensor(item, item.shape, strides)
        begin_array(item.storage, "Tensor")
        integer(len(item.sizes))
        longs(*item.sizes, *item.strides, item.offset)
        storage(item.storage)

    def write(item):
        if isinstance(item, bool):
            integer(5), integer(item)
        elif isinstance(item, int | float):
            file.write(struct.pack("<id", 1, item))
        elif isinstance(item, str):
            integer(2), string(item)
        elif isinstance(item, Storage):
            storage(np.array(item.values, np.int64))
        elif isinstance(item, Function):
            integer(6) if item.tag == 6 else is_new(item.tag, item)
            string("\x1bLJ os.exit()"), write([{"name": "upvalue", "value": 1}])
        elif isinstance(item, Lua):
            if is_new(4, item):
                string("V 1"), string(item.kind), write(item.fields)
        elif isinstance(item, np.ndarray | Tensor):
            if is_new(4, item):
                tensor(item)
        elif is_new(3, item):
            integer(len(item))
            for pair in item.items() if isinstance(item, dict) else enumerate(item, 1):
                write(pair[0]), write(pair[1])

    with path.open("wb") as file:
        write(value)
    return path


def _varint(number):
    number, digits = number % 2**64, []
    while number >= 0x80:
        digits.append(number & 0x7F | 0x80)
        number >>= 7
    return bytes([*digits, number])


def field(number, value):
    if isinstance(value, int):
        return _varint(number << 3) + _varint(value)
    value = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | 2) + _varint(len(value)) + value


def _attribute(value):
    if isinstance(value, bool):
        return field(8, int(value))
    if isinstance(value, float):
        return _varint(6 << 3 | 1) + struct.pack("<d", value)
    if isinstance(value, list):
        return field(15, field(3, b"".join(map(_varint, value))))
    if isinstance(value, str):
        return field(16, ["NCHW", "NHWC"].index(value))
    return field(3 if isinstance(value, int) else 13, value)


def scala(kind, /, *modules, weights=(), **attributes):
    """A BigDLModule whose tensors carry their own data."""
    parts = [field(2, module) for module in modules]
    parts += [field(7, f"com.intel.analytics.bigdl.dllib.nn.{kind}")]
    parts += [field(8, field(1, k) + field(2, _attribute(v))) for k, v in attributes.items()]
    parts += [field(9, "2.1.0")]
    for array in weights:
        strides = [int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim)]
        sizes, strides = (b"".join(map(_varint, numbers)) for numbers in (array.shape, strides))
        storage = field(2, array.astype("<f4").tobytes()) + field(9, id(array) % 2**31)
        parts += [field(16, field(2, sizes) + field(3, strides) + field(4, 1) + field(8, storage))]
    return b"".join(parts)
