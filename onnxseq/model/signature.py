"""How a model's flat inputs and outputs group into ragged batches and tables."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from onnxseq.errors import Error
from onnxseq.model.protos import metadata_of, walk

METADATA_KEY = "onnxseq.signature"
FORMAT_VERSION = 1
LENGTHS_SUFFIX = "_lengths"
MAX_TABLE_DEPTH = 32


@dataclass(frozen=True)
class Port:
    """An input or output: one tensor, or a ragged batch's two."""

    name: str
    dtype: np.dtype | None  # None where it is not a tensor
    shape: tuple[int | str | None, ...] | None
    ragged: bool = False

    @property
    def lengths(self) -> str:
        return self.name + LENGTHS_SUFFIX

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, self.lengths) if self.ragged else (self.name,)

    def __str__(self) -> str:
        if self.dtype is None:
            return "not a tensor"
        sizes = ["..."] if self.shape is None else ["?" if d is None else d for d in self.shape]
        dtype = "string" if self.dtype.kind == "O" else self.dtype.name
        return f"{'ragged ' * self.ragged}{dtype}[{', '.join(map(str, sizes))}]"


Tree = Port | tuple["Tree", ...]


class Named(tuple[Tree, ...]):
    """A table whose entries have names: a dict, or with `is_tuple` a named tuple."""

    names: tuple[str, ...]
    is_tuple: bool

    @classmethod
    def of(cls, entries: Mapping[str, Tree], is_tuple: bool = False) -> Named:
        table = cls(entries.values())
        table.names, table.is_tuple = tuple(entries), is_tuple
        return table


class Fixed(tuple[Tree, ...]):
    """A Python value, such as None or a flag, that was built in. It is a table of no tensors."""

    value: Any

    @classmethod
    def of(cls, value: Any) -> Fixed:
        fixed = cls()
        fixed.value = value
        return fixed


def leaves(tree: Tree) -> Iterator[Port]:
    if isinstance(tree, Port):
        yield tree
    else:
        for entry in tree:
            yield from leaves(entry)


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Tree, ...]
    outputs: Tree
    tensors: dict[str, Port]  # every input and output by itself
    # The rest is known only of models that onnxseq built.
    built_here: bool = False
    mixes_batch: bool = False  # by design, as when it narrows or sums the batch
    ample_sizes: dict[str, int] = field(default_factory=dict)  # that fit every window

    @classmethod
    def of(cls, model: onnx.ModelProto) -> Signature:
        graph = model.graph
        defaults = {tensor.name for tensor in graph.initializer}
        inputs = [_port(info) for info in graph.input if info.name not in defaults]
        outputs = [_port(info) for info in graph.output]
        tensors = {port.name: port for port in (*outputs, *inputs)}
        stored = _stored(model)
        # Other people's `x` and `x_lengths` are usually a padded tensor and its lengths.
        ours = bool(stored) or any(n.domain.startswith("onnxseq.") for n in walk(graph.node))
        given = _restore(stored.get("inputs"), inputs)
        returned = _restore(stored.get("outputs"), outputs)
        built_here = given is not None and returned is not None and not stored.get("foreign")
        if returned is None:
            paired = _pair(outputs, ours)
            returned = paired[0] if len(paired) == 1 else paired
        return cls(
            given if isinstance(given, tuple) else _pair(inputs, ours),
            returned,
            tensors,
            built_here,
            bool(stored.get("mixes_batch")),
            stored.get("ample_sizes", {}),
        )

    @property
    def input_tensors(self) -> list[Port]:
        return [self.tensors[name] for port in leaves(self.inputs) for name in port.names]


def to_metadata(
    inputs: Tree,
    outputs: Tree,
    mixes_batch: bool,
    ample_sizes: dict[str, int],
    *,
    foreign: bool = False,
) -> dict[str, str]:
    """A `foreign` graph was not built from our layers, so it may take padding and lengths."""

    def encode(tree: Tree) -> Any:
        if isinstance(tree, Port):
            return {"ragged": tree.name} if tree.ragged else tree.name
        if isinstance(tree, Fixed):
            return {"fixed": tree.value}
        entries = [encode(entry) for entry in tree]
        if isinstance(tree, Named):
            return {"tuple" if tree.is_tuple else "dict": entries, "names": tree.names}
        return entries

    stored = {
        "version": FORMAT_VERSION,
        "inputs": encode(inputs),
        "outputs": encode(outputs),
        "mixes_batch": mixes_batch,
        "ample_sizes": ample_sizes,
        **({"foreign": True} if foreign else {}),
    }
    return {METADATA_KEY: json.dumps(stored, separators=(",", ":"))}


def _stored(model: onnx.ModelProto) -> dict[str, Any]:
    if (text := metadata_of(model, METADATA_KEY)) is None:
        return {}
    try:
        stored = json.loads(text)
        version, sizes = stored["version"], stored.get("ample_sizes", {}).values()
        if not all(isinstance(size, int) and size >= 0 for size in sizes):
            raise ValueError("a size is not a count")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise Error(f"the model's {METADATA_KEY} metadata is damaged: {error}") from None
    if version != FORMAT_VERSION:
        raise Error(f"the model has signature format {version!r}, which needs a newer onnxseq")
    return stored


def _restore(stored: Any, ports: Sequence[Port]) -> Tree | None:
    """The stored structure, or None if the graph has been edited since."""
    by_name = {port.name: port for port in ports}

    def decode(entry: Any, depth: int) -> Tree:
        if depth > MAX_TABLE_DEPTH + 1:
            raise Error(f"the model's tables nest more than {MAX_TABLE_DEPTH} deep")
        if isinstance(entry, list):
            return tuple(decode(item, depth + 1) for item in entry)
        if not isinstance(entry, dict):
            return by_name[entry]
        if "fixed" in entry:
            return Fixed.of(entry["fixed"])
        if "names" in entry:
            kind = "tuple" if "tuple" in entry else "dict"
            items = [decode(item, depth + 1) for item in entry[kind]]
            named = dict(zip(map(str, entry["names"]), items, strict=True))
            return Named.of(named, kind == "tuple")
        return _as_ragged(by_name[entry["ragged"]])

    try:
        tree = decode(stored, 0)
    except (KeyError, TypeError, ValueError):
        return None
    names = [name for port in leaves(tree) for name in port.names]
    # A graph cannot be without outputs, so an empty table leaves a placeholder.
    return tree if sorted(names) == sorted(by_name) or not names else None


def _pair(ports: Sequence[Port], by_convention: bool) -> tuple[Port, ...]:
    counts = {p.name for p in ports if p.dtype == np.int64 and p.shape and len(p.shape) == 1}
    paired = [_as_ragged(p) if by_convention and p.lengths in counts else p for p in ports]
    taken = {port.lengths for port in paired if port.ragged}
    return tuple(port for port in paired if port.name not in taken)


def _as_ragged(port: Port) -> Port:
    return Port(port.name, port.dtype, port.shape, ragged=True)


def _port(info: onnx.ValueInfoProto) -> Port:
    tensor = info.type.tensor_type
    if tensor.elem_type not in onnx.helper.get_all_tensor_dtypes():
        return Port(info.name, None, None)
    shape = tuple(
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else d.dim_param or None
        for d in tensor.shape.dim
    )
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return Port(info.name, dtype, shape if tensor.HasField("shape") else None)
