"""A module's arguments and results, as the tensors in them and the structure around those."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from onnxseq.errors import Error
from onnxseq.model.signature import (
    LENGTHS_SUFFIX,
    MAX_TABLE_DEPTH,
    Fixed,
    Named,
    Port,
    Tree,
    leaves,
)
from onnxseq.ragged import Ragged
from onnxseq.runtime.feeds import Feeds

_Example: TypeAlias = torch.Tensor | list[torch.Tensor]  # A list is a ragged batch.
Form = Literal["tensor", "array", "numbers", "list", "lists", "packed", "packed sorted"]
INSTEAD_OF_NESTED = (
    "a nested tensor, which has no ONNX form. Use a list of tensors or a PackedSequence, which "
    "export as a ragged batch, or pad_sequence and a mask"
)


@dataclasses.dataclass(frozen=True)
class Argument:
    port: Port
    form: Form  # in which the module takes it

    def as_argument(self, feeds: Feeds) -> Any:
        """A copy, since a module may change its arguments in place."""
        array = feeds[self.port.name].copy()
        if self.form in ("array", "numbers"):
            return array if self.form == "array" else array.tolist()
        if self.form == "tensor":
            return torch.from_numpy(array)
        batch = [torch.tensor(x) for x in Ragged(array, feeds[self.port.lengths])]
        if self.form in ("list", "lists"):
            return batch if self.form == "list" else [sequence.tolist() for sequence in batch]
        return pack_sequence(batch, enforce_sorted=self.form == "packed sorted")


class Call:
    """An example call. The lists named in `tables` have a fixed size, and are not batches."""

    def __init__(
        self, module: torch.nn.Module, args: Any, kwargs: Any, tables: Collection[str] = ()
    ) -> None:
        args, kwargs = () if args is None else args, {} if kwargs is None else kwargs
        if not isinstance(args, tuple) or isinstance(args, PackedSequence):
            raise Error(f"expected the inputs as a tuple, such as (x,), got {type(args).__name__}")
        if not isinstance(kwargs, Mapping):
            raise Error(f"expected kwargs as a dict, got {type(kwargs).__name__}")
        self.inputs: list[Argument] = []
        self.example: Feeds = {}
        self.names = Names()
        self._tables, self._positional = tables, len(args)
        named = _by_name(module, args, kwargs)
        read = {name: self._read(value, name, 0) for name, value in named.items()}
        self.tree = Named.of({name: tree for name, (tree, _) in read.items()})
        self._builders = {name: build for name, (_, build) in read.items()}
        if not self.inputs:
            raise Error("expected at least one example input that is a tensor")

    @property
    def ports(self) -> list[Port]:
        return [given.port for given in self.inputs]

    def unexpected_order(self, module: torch.nn.Module) -> list[str]:
        """The arguments that hold tensors, if `forward` lists them in another order."""
        named = zip(self.tree.names, self.tree, strict=True)
        given = [name for name, tree in named if any(leaves(tree))]
        listed = [name for name in inspect.signature(module.forward).parameters if name in given]
        return [] if listed == [name for name in given if name in listed] else given

    def apply(self, module: torch.nn.Module, arguments: Sequence[Any]) -> Any:
        """Calls `module` as in the example, with one argument in the place of each input."""
        built = [(name, build(arguments)) for name, build in self._builders.items()]
        positional = (value for _, value in built[: self._positional])
        return module(*positional, **dict(built[self._positional :]))

    def _read(self, value: Any, name: str, depth: int) -> tuple[Tree, Callable[[Any], Any]]:
        _check_depth(depth, f"input {name}")
        if found := _as_input(value, name, name in self._tables):
            example, form = found
            index, port = len(self.inputs), self.names.port(name, isinstance(example, list))
            self.inputs.append(Argument(port, form))
            if isinstance(example, list):
                self.example[port.name] = torch.cat(example).numpy()
                self.example[port.lengths] = np.array([len(x) for x in example], np.int64)
            else:
                self.example[port.name] = example.contiguous().numpy()
            return port, lambda arguments: arguments[index]
        if _is_constant(value):
            return Fixed.of(value), lambda _: value
        entries = _entries(value, f"input {name}")
        read = [self._read(item, f"{name}_{key}", depth + 1) for key, item in entries.items()]
        return _table(value, entries, [tree for tree, _ in read]), lambda arguments: _like(
            value, {key: build(arguments) for key, (_, build) in zip(entries, read, strict=True)}
        )


class Names:
    """Hands out each name of an input or output once."""

    def __init__(self, taken: Collection[str] = ()) -> None:
        self.taken = set(taken)

    def port(self, name: str, ragged: bool) -> Port:
        while name in self.taken or (ragged and name + LENGTHS_SUFFIX in self.taken):
            name += "_"
        port = Port(name, None, None, ragged)
        self.taken.update(port.names)
        return port


def read_result(
    result: Any, names: Names, as_batch: Callable[[Any], Sequence[torch.Tensor] | None]
) -> tuple[Tree, dict[str, torch.Tensor]]:
    """The structure and the tensors. `as_batch` gives a ragged batch's values and lengths."""
    tensors: dict[str, torch.Tensor] = {}

    def read(value: Any, name: str, depth: int) -> Tree:
        _check_depth(depth, f"output {name}")
        parts = [value] if isinstance(value, torch.Tensor) else as_batch(value)
        if parts is not None:
            port = names.port(name, ragged=len(parts) == 2)
            tensors.update(zip(port.names, parts, strict=True))
            return port
        if isinstance(value, torch.SymInt):
            return read(torch.full((), value, dtype=torch.int64), name, depth)
        if _is_constant(value):
            return Fixed.of(value)
        entries = _entries(value, f"output {name}")
        trees = [
            read(item, f"{name}_{key}" if depth else _top_name(key), depth + 1)
            for key, item in entries.items()
        ]
        return _table(value, entries, trees)

    return read(result, "y", 0), tensors


def as_numpy(result: Any) -> Any:
    """What a module returned, as arrays in lists."""
    if isinstance(result, PackedSequence):
        result = unpack_sequence(result)
    if isinstance(result, torch.Tensor):
        return result.detach().numpy()
    if _is_constant(result) or isinstance(result, np.ndarray | np.generic):
        return result
    return [as_numpy(item) for item in _entries(result, "an output").values()]


def _by_name(module: torch.nn.Module, args: tuple[Any, ...], kwargs: Any) -> dict[str, Any]:
    signature = inspect.signature(module.forward)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        raise Error(f"the example does not fit {type(module).__name__}.forward: {error}") from None
    names = []
    for name, parameter in signature.parameters.items():
        rest = parameter.kind is parameter.VAR_POSITIONAL
        names += [f"{name}{i}" for i in range(len(args))] if rest else [name]
    return {**dict(zip(names, args, strict=False)), **kwargs}


def _as_input(value: Any, name: str, is_table: bool) -> tuple[_Example, Form] | None:
    if isinstance(value, torch.Tensor):
        return _tensor(value, name), "tensor"
    if isinstance(value, np.ndarray):
        return _tensor(value, name), "array"
    if isinstance(value, PackedSequence):
        sequences = [_tensor(sequence, name) for sequence in unpack_sequence(value)]
        return sequences, "packed sorted" if value.sorted_indices is None else "packed"
    if not isinstance(value, list | Ragged) or is_table:
        return None
    if not len(value):
        raise Error(f"input {name}: expected an example with at least one entry, got an empty list")
    if _are_numbers(value):
        return _tensor(np.array(value), name), "numbers"
    if all(map(_are_numbers, value)):
        return [_tensor(sequence, name) for sequence in Ragged.from_sequences(value)], "lists"
    if all(isinstance(item, torch.Tensor | np.ndarray) and item.ndim for item in value):
        sequences = [_tensor(item, name) for item in value]
        if len({(sequence.dtype, sequence.shape[1:]) for sequence in sequences}) == 1:
            return sequences, "list"
    return None


def _are_numbers(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(x, int | float | np.number) for x in value)


def _tensor(value: Any, name: str) -> torch.Tensor:
    try:
        tensor = torch.tensor(value.copy()) if isinstance(value, np.ndarray) else value
    except TypeError:
        raise Error(f"input {name}: expected numbers, got an array of {value.dtype}") from None
    if tensor.is_nested:
        raise Error(f"input {name} is {INSTEAD_OF_NESTED}")
    if tensor.dtype in (torch.float16, torch.bfloat16):
        raise Error(f"input {name}: expected float32, got {tensor.dtype}")
    if not tensor.numel():
        raise Error(f"input {name}: expected an example that is not empty, got {[*tensor.shape]}")
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _is_constant(value: Any) -> bool:
    return value is None or isinstance(value, int | float | str)


def _entries(value: Any, what: str) -> dict[Any, Any]:
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    raise Error(
        f"{what}: expected tensors, in tuples, lists, dicts or dataclasses, "
        f"got {type(value).__name__}"
    )


def _table(value: Any, entries: Mapping[Any, Any], trees: Sequence[Tree]) -> Tree:
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return tuple(trees)
    named = dict(zip(map(str, entries), trees, strict=True))
    return Named.of(named, is_tuple=not isinstance(value, Mapping))


def _like(value: Any, entries: dict[Any, Any]) -> Any:
    if isinstance(value, Mapping):
        return entries
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        kind: Any = type(value)
        return kind(**entries)
    return type(value)(entries.values())


def _top_name(key: Any) -> str:
    return key if isinstance(key, str) and key else f"y{key}"


def _check_depth(depth: int, what: str) -> None:
    if depth >= MAX_TABLE_DEPTH:
        raise Error(f"{what[:40]}: expected tables that nest less than {MAX_TABLE_DEPTH} deep")
