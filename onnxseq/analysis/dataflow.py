"""Follows an input through a graph, to see what is done with it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from onnxseq.graph.definition import find
from onnxseq.model.protos import all_graphs, opsets_of, walk
from onnxseq.ops.rnn.standard import CELLS

MASK_FILL = -1e4  # The weakest additive mask in use.
SHUT = MASK_FILL / 2  # A key with a bias this low has no weight, even with a position bias on top.

_AXES = {"Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten"}
# Operators whose first output holds values of their first input.
_MOVES = {
    *_AXES,
    *("Cast", "CastLike", "Identity", "Expand", "Tile", "Slice", "Gather", "GatherND", "TopK"),
    *("Concat", "Pad", "Narrow", "NarrowTable", "Replicate", "PaddingReshape", "Pool"),
    *("FromSamples", "FromPadded", "ToPadded"),
}
_KEEP_IDS = {*_MOVES, "Where", "Add", "Sub"}
_KEEP_KEYS = {*_MOVES, "Mul"}
_ATTENDING = ("MatMul", "Einsum", "Attention", "MultiHeadAttention", "GeneralAttention")
_KEEP_LENGTHS = {*_KEEP_IDS, "Div", "Floor", "Ceil", "Max", "Min", "Clip"}
_ORDERS: dict[str, Callable[..., Any]] = {
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
}
COMPARISONS: dict[str, Callable[..., Any]] = {**_ORDERS, "Equal": np.equal}
_LIMITS = {*COMPARISONS, "Min", "Max", "Clip", "Div", "Mod"}
ARITHMETIC: dict[str, Callable[..., Any]] = {
    **COMPARISONS,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
    "Neg": np.negative,
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Where": np.where,
}
# Which input of an operator is its lengths, and which its mask of keys.
_LENGTHS = {**dict.fromkeys(CELLS, 4), "ReverseSequence": 1}
_KEY_MASKS = {
    "Attention": 3,
    "MultiHeadAttention": 4,
    "QAttention": 5,
    "EmbedLayerNormalization": 7,
    "QEmbedLayerNormalization": 7,
}
# Which inputs of an operator are earlier keys and values, `[batch, heads, steps, head size]`.
_PASTS = {"Attention": (4, 5), "MultiHeadAttention": (6, 7), "GroupQueryAttention": (3, 4)}
# For each input of an operator that is ids, the input that is their table.
_TABLES = {
    **{name: {1: 0} for name in ("Gather", "GatherBlockQuantized")},
    "EmbedLayerNormalization": {0: 2, 1: 4, 8: 3},
    "QEmbedLayerNormalization": {0: 2, 1: 4},
}
_UNPACK_WEIGHTS = ("Cast", "Identity", "QuantizeLinear", "DequantizeLinear")


Use = tuple[onnx.NodeProto, int]
Values = dict[str, np.ndarray]


class Dataflow:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._nodes = [node for node in walk(model.graph.node) if node.output]
        self._opsets = opsets_of(model)
        self._tensors = {t.name: t for graph in all_graphs(model) for t in graph.initializer}
        self._stored_as: dict[str, str] = {}
        self._uses: defaultdict[str, list[Use]] = defaultdict(list)
        for node in self._nodes:
            for position, name in enumerate(node.input):
                self._uses[name].append((node, position))
            if node.op_type == "Constant" and node.attribute:
                self._tensors[node.output[0]] = node.attribute[0].t
            elif node.op_type in _UNPACK_WEIGHTS and node.input:
                self._stored_as[node.output[0]] = self._stored_as.get(node.input[0], node.input[0])

    def id_limit(self, name: str) -> int | None:
        """The rows of the smallest table that the input indexes."""
        uses = list(self._reached(name, _KEEP_IDS))
        tables = (self._table(*use) for use in uses)
        limits = [shape[0] for shape in tables if len(shape) > 1]
        return min([*limits, *filter(None, (self._classes(*use) for use in uses))], default=None)

    def tables_of(self, name: str) -> list[onnx.TensorProto]:
        """The weights whose rows the input picks, with nothing added to it."""
        uses = (use for use in self._reached(name, {*_MOVES, "Where"}) if self._table(*use)[1:])
        names = (node.input[_TABLES[node.op_type][position]] for node, position in uses)
        return [self._tensors[self._stored_as.get(table, table)] for table in names]

    def table_sizes(self) -> set[int]:
        """The entries in each constant of which a part is taken."""
        sizes = set()
        for node in self._nodes:
            places = _TABLES.get(node.op_type, {0: 0} if node.op_type == "Slice" else {})
            for name in (node.input[at] for at in places.values() if at < len(node.input)):
                dims = self._tensors.get(self._stored_as.get(name, name), onnx.TensorProto()).dims
                sizes.update([size for size in dims if size > 1][:1])
        return sizes

    def is_time_major(self, name: str) -> bool:
        """Whether the input reaches a recurrence, perhaps embedded, with its axes as they came."""
        for node, position in self._reached(name, _KEEP_IDS - _AXES):
            if node.op_type in CELLS and not node.domain and position in (0, 5, 6):
                return _attribute(node, "layout") == 0
            if self._table(node, position) and self.is_time_major(node.output[0]):
                return True
        return False

    def cache_axis(self, name: str, rank: int) -> int | None:
        """The axis along which the model puts new steps after those of this input."""
        for node, position in (
            self._reached(name, ("Identity", "Cast", "Concat")) if rank > 2 else ()
        ):
            if position in _PASTS.get(node.op_type, ()) and rank == 4:
                return 2
            is_first = node.op_type == "Concat" and position == 0 and len(node.input) == 2
            if is_first and any(
                n.op_type in _ATTENDING for n, _ in self._reached(node.output[0], _KEEP_KEYS)
            ):
                return _attribute(node, "axis") % rank
        return None

    def counts_steps(self, name: str) -> bool:
        """Whether the value is given to an operator as lengths, or compared with positions."""
        for node, position in self._reached(name, _KEEP_LENGTHS):
            if operator := find(node.domain, node.op_type, self._opsets):
                if operator.inputs[position : position + 1] == ("lengths",):
                    return True
            elif node.op_type in _ORDERS:
                if self._positions.intersection(node.input):
                    return True
            elif position == _LENGTHS.get(node.op_type):
                return True
        return False

    def compared_with(self, name: str) -> int | None:
        """The largest constant that the input is compared with."""
        return max(self.compared(name), default=None)

    def shut_ids(self, name: str) -> list[int]:
        """Those, around the constants that it is compared with, that make the model shut keys."""
        compared = self.compared(name)
        near = sorted({i + k for i in compared for k in (-1, 0) if i + k >= 0})
        plain = max(compared, default=0) + 1
        found = (self._padding(name, (i, plain), False) for i in near)
        return [i for i, padding in zip(near, found, strict=True) if padding == i]

    def thresholds(self) -> set[int]:
        """The constants that a size, or a position, is compared with."""
        sizes = {node.output[0] for node in self._nodes if node.op_type in ("Shape", "Size")}
        found = set()
        for node in self._nodes:
            given = [x for x in node.input if x and x not in self._scalars]
            is_size = bool(given) and sizes.issuperset(given)
            if is_size:
                sizes.update(node.output)
            if node.op_type in _LIMITS and is_size:
                found |= {abs(self._scalars[x].item()) for x in node.input if x in self._scalars}
        return {int(number) for number in found if np.isfinite(number)}

    def mask_padding(self, name: str, is_float: bool) -> float | None:
        """The value that stands for padding, if the input is used as a mask."""
        return self._padding(name, (0, 1), is_float)

    def compared(self, name: str) -> set[int]:
        """The constants that the input is compared with."""
        tests = (node for node, _ in self._reached(name, _MOVES) if node.op_type in COMPARISONS)
        numbers = [self._scalars[x] for node in tests for x in node.input if x in self._scalars]
        return {int(number) for number in numbers if np.isfinite(number)}

    def _padding(self, name: str, pair: tuple[int, int], is_float: bool) -> float | None:
        """Works out what each of two values becomes, until one of them shuts something out."""
        varied = {name: np.array(pair, float)}
        hints, is_summed = [], False
        for node in self._nodes:
            if not any(x in varied for x in node.input) or _evaluate(node, varied, self._scalars):
                continue
            position, values = next((i, varied[x]) for i, x in enumerate(node.input) if x in varied)
            is_key_mask = position == _KEY_MASKS.get(node.op_type)
            if node.op_type == "Where" and position == 0 and len(node.input) == 3:
                fills = [self._scalars.get(x, np.nan) for x in node.input[1:]]
                values = np.where(values, *fills)
                hints.append(~np.isnan(values))
            elif node.op_type == "Mul":
                hints.append(values == 0)
            elif node.op_type == "ReduceSum":
                is_summed, is_key_mask = True, self.counts_steps(node.output[0])
            elif is_float and node.op_type == "Add" and tuple(values) == pair:
                later = self._reached(node.output[0], {"Add", "Cast"})
                if any(user.op_type == "Softmax" for user, _ in later):
                    return MASK_FILL
            for shut in (values <= SHUT, (values == 0) & is_key_mask):
                if shut.sum() == 1:
                    return pair[shut.argmax()]
        # Floats are multiplied for many reasons, but a masked mean also counts its mask.
        found = (pair[shut.argmax()] for shut in hints if shut.sum() == 1)
        return next(found, None) if is_summed or not is_float else None

    @cached_property
    def _scalars(self) -> Values:
        """The constants whose elements are all one number."""
        known = {name: x for name, t in self._tensors.items() if (x := _scalar(t)) is not None}
        for node in self._nodes:
            if node.op_type in ("Constant", "ConstantOfShape") and node.attribute:
                given = node.attribute[0]
                number = {"value_int": given.i, "value_float": given.f}.get(given.name)
                value = _scalar(given.t) if number is None else np.array(number, float)
                if value is not None:
                    known[node.output[0]] = value
            elif node.op_type not in ("And", "Or", "Concat"):
                _evaluate(node, known, {})
        return known

    @cached_property
    def _positions(self) -> set[str]:
        """The values that count 0, 1, 2 and on along an axis."""
        ranges = (node.output[0] for node in self._nodes if node.op_type == "Range")
        return {node.input[i] for name in ranges for node, i in self._reached(name, _MOVES)}

    def _table(self, node: onnx.NodeProto, position: int) -> list[int]:
        """The shape of the weight whose rows this use looks up, or []."""
        place = _TABLES.get(node.op_type, {}).get(position, len(node.input))
        if place >= len(node.input) or _attribute(node, "axis") or _attribute(node, "gather_axis"):
            return []
        tensor = self._tensors.get(self._stored_as.get(node.input[place], node.input[place]))
        return [] if tensor is None else list(tensor.dims)

    def _classes(self, node: onnx.NodeProto, position: int) -> int | None:
        """How many there are, if this use makes one-hot vectors, as by comparing with them all."""
        other = node.input[1 - position] if len(node.input) > 1 and position < 2 else ""
        if node.op_type == "OneHot" and position == 0 and other in self._scalars:
            return int(self._scalars[other])
        dims = self._tensors[other].dims if other in self._tensors else [0]
        is_list = node.op_type == "Equal" and len(dims) > 0 and math.prod(dims) == dims[-1] > 2
        return dims[-1] if is_list else None

    def _reached(self, name: str, through: Collection[str]) -> Iterator[Use]:
        pending, seen = [name], {name}
        while pending:
            for node, position in self._uses[pending.pop()]:
                yield node, position
                is_data = position > 0 if node.op_type == "Where" else position == 0
                if node.op_type in through and (is_data or node.op_type in ("Concat", "Add")):
                    fresh = set(node.output[:1]) - seen
                    seen |= fresh
                    pending += fresh


def _evaluate(node: onnx.NodeProto, values: Values, constants: Values) -> bool:
    """Adds the node's result to `values`, if they and `constants` decide it."""
    own = [values[x] for x in node.input if x in values]
    inputs = [values.get(x, constants.get(x)) for x in node.input]
    if not own:
        return False
    if node.op_type in ARITHMETIC and all(x is not None for x in inputs):
        try:
            with np.errstate(all="ignore"):
                result = ARITHMETIC[node.op_type](*inputs)
        except (TypeError, ValueError):  # The node is malformed, which is for others to report.
            return False
    elif node.op_type in ("And", "Or", "Concat"):  # Another mask, or more steps, join this one.
        result = own[0]
    elif node.op_type in _MOVES and node.input[0] in values:
        result = own[0] != 0 if _attribute(node, "to") == onnx.TensorProto.BOOL else own[0]
    else:
        return False
    values[node.output[0]] = np.asarray(result, float)
    return True


def _scalar(tensor: onnx.TensorProto) -> np.ndarray | None:
    if math.prod(tensor.dims) != 1 or tensor.data_location == tensor.EXTERNAL:
        return None
    try:
        return np.asarray(onnx.numpy_helper.to_array(tensor), float).reshape(())
    except (TypeError, ValueError, KeyError):
        return None


def _attribute(node: onnx.NodeProto, name: str) -> int:
    return next((attribute.i for attribute in node.attribute if attribute.name == name), 0)
