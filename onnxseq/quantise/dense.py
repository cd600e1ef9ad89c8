"""Replaces a model's fused products, and its embedding tables, by their int8 forms."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx_ir as ir

from onnxseq.errors import CheckFailed, Left
from onnxseq.graph.building import BOOL, FLOAT, Op
from onnxseq.graph.emit import emit
from onnxseq.model.constants import computed_weights, stored_tensor
from onnxseq.model.editor import copy_of, editing, name_after, take_over
from onnxseq.model.finishing import tidy_keeping_inputs
from onnxseq.model.nodes import attribute, describe, kind, operands
from onnxseq.model.operators import operator_of
from onnxseq.model.weight_store import stored
from onnxseq.ops import dense
from onnxseq.ops.dense.rotation import BLOCKS, as_matrix, quantise_weights, rotated, rounded_up
from onnxseq.ops.rounding import LEAST_PEAK, MAX_FEATURES

#: The input of a model with switches: whether each layer runs in int8.
SWITCHES = "onnxseq/in int8"
_INT8_FORMS = {
    dense.Dense: dense.DenseInt8,
    dense.FeedForward: dense.FeedForwardInt8,
    dense.Projections: dense.ProjectionsInt8,
}
_MOST_PADDING = 1.125  # of a row, to fill a larger block
_LEAST_TABLE = 0.02  # of all weights. A smaller table, as of positions, has little to save.
_AT_A_TIME = 2**16  # entries of a table


class Result(NamedTuple):
    model: onnx.ModelProto | None  # None without a product to quantise
    layers: list[str]  # those that can be int8, in the order of the switches
    left: list[tuple[str, str]]


def to_int8(source: onnx.ModelProto, kept: Collection[str] = (), switches: bool = False) -> Result:
    """Layers `kept` stay float32. With `switches`, each runs in both ways, and an input chooses."""
    model, left = ir.from_proto(source), []
    layers: list[str] = []
    graph, flags, has_product = model.graph, ir.val(SWITCHES, BOOL, [None]), False
    with editing(model, "int8") as op:
        quantiser = _Quantiser(op, graph)
        for node in list(graph):
            try:
                if (build := quantiser.builder_of(node)) is None:
                    continue
            except Left as why:
                left.append((describe(node), f"not int8, since {why}"))
                continue
            number, has_product = len(layers), has_product or kind(node) != "Gather"
            layers.append(describe(node))
            if layers[-1] in kept:
                continue
            results = build()
            if switches:
                pairs = zip(results, copy_of(op, node, node.inputs), strict=True)
                results = [op.Where(op.Gather(flags, number), *pair) for pair in pairs]
            for old, new in zip(node.outputs, results, strict=True):
                new.type, new.shape = old.type or new.type, old.shape
                take_over(op, old, new)
        if switches:
            flags.const_value = ir.tensor(np.ones(len(layers), bool))
            graph.inputs.append(flags)
            graph.register_initializer(flags)
    if not has_product:
        return Result(None, [], left)
    tidy_keeping_inputs(model)
    return Result(ir.to_proto(model), layers, left)


def block_for(depths: Sequence[int]) -> int:
    """A larger block spreads an outlier further."""
    least = BLOCKS[0]
    return max(
        block
        for block in BLOCKS
        if all(rounded_up(n, block) <= _MOST_PADDING * rounded_up(n, least) for n in depths)
    )


class _Quantiser:
    def __init__(self, op: Op, graph: ir.Graph) -> None:
        self._op, self._opsets, self._count = op, graph.opset_imports, 0
        constants = (node.outputs[0] for node in graph if kind(node) == "Constant")
        tensors = map(stored_tensor, (*graph.initializers.values(), *constants))
        self._total = sum(tensor.size for tensor in tensors if tensor is not None)
        # Shared weights stay shared.
        self._shape, self._signs = (
            cache(_finite_shape),
            cache(lambda n: self._stored(_signs_for(n))),
        )
        self._matrix, self._table = cache(self._new_matrix), cache(self._new_table)

    def builder_of(self, node: ir.Node) -> Callable[[], Sequence[ir.Value]] | None:
        """What emits the node's int8 form, if it has one."""
        operator = operator_of(node, self._opsets)
        if kind(node) == "Gather" and self._is_table(node):
            self._shape(node.inputs[0])
            return lambda: [self._look_up(node)]
        if not isinstance(operator, dense.Block) or type(operator) not in _INT8_FORMS:
            return None
        if any(x is not None and (x.dtype is None or x.shape is None) for x in node.inputs):
            raise Left("the model does not declare the types of its inputs")
        parts = operator.parts(node.inputs)
        depths = [self._shape(p.weights)[operator.transposed] for p in parts.products]
        if max(depths) > MAX_FEATURES:
            raise Left(f"it has more than {MAX_FEATURES} inputs")
        return lambda: self._products(node, operator, block_for(depths))

    def _is_table(self, node: ir.Node) -> bool:
        table = operands(node, 1)[0]
        source = table.producer()
        is_widened = kind(source) == "Cast" and attribute(source, "to") == FLOAT
        tensor = stored_tensor(source.inputs[0] if is_widened else table)
        dtypes = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16) if is_widened else (FLOAT,)
        if tensor is None or tensor.dtype not in dtypes or len(tensor.shape) != 2:
            return False
        # Another kind of reader would keep the float32 table in the file.
        is_free = all(
            kind(n) == "Gather" or n.domain == dense.Dense.domain for n in table.consumers()
        )
        is_large = tensor.size >= _LEAST_TABLE * self._total and tensor.shape.numpy()[1] > 4
        return is_free and is_large and attribute(node, "axis", 0) in (0, -2)

    def _products(self, node: ir.Node, operator: dense.Block, block: int) -> Sequence[ir.Value]:
        dropped = ("transposed", *operator.ratios)
        options = {name: v for name, v in operator.attributes().items() if name not in dropped}
        form, parts = (
            _INT8_FORMS[type(operator)](block=block, **options),
            operator.parts(node.inputs),
        )
        products = [
            self._matrix(product.weights, operator.transposed, block)._replace(bias=product.bias)
            for product in parts.products
        ]
        results = emit(self._op, form, *form.arrange(parts._replace(products=products)))
        results = results if isinstance(results, tuple) else [results]
        name_after(results[0], node)
        return results

    def _look_up(self, node: ir.Node) -> ir.Value:
        op, (table, ids) = self._op, node.inputs
        whole, scales = self._table(table)
        [rows] = copy_of(op, node, [whole, ids])
        [factors] = copy_of(op, node, [scales, ids])  # Its name may be the message for a wrong id.
        return op.Mul(op.Cast(rows, to=FLOAT), factors)

    def _new_table(self, table: ir.Value) -> list[ir.Value]:
        weights = computed_weights(table)
        # A table may be most of the model, so there is no room for float32 copies of it.
        parts = map(_rounded_rows, np.array_split(weights, 1 + weights.size // _AT_A_TIME))
        return [self._stored(np.concatenate(arrays)) for arrays in zip(*parts, strict=True)]

    def _new_matrix(self, value: ir.Value, transposed: bool, block: int) -> dense.Product[Any]:
        weights = computed_weights(value) if transposed else computed_weights(value).T
        signs = _signs_for(weights.shape[1])
        whole, scales = quantise_weights(weights, signs, block)
        # Layers with wrong weights would otherwise pass for ones that have to stay float32.
        x = np.random.default_rng(0).standard_normal((4, len(signs)), np.float32)
        error = rotated(x * signs, block) @ as_matrix(whole, len(scales)) * scales - x @ weights.T
        if (np.abs(error) > 4 * scales * (rounded_up(len(signs), block) * block) ** 0.5).any():
            raise CheckFailed(f"the int8 model failed its check: the weights {value.name} are off")
        return dense.Product(
            self._stored(whole), None, self._stored(scales), self._signs(len(signs))
        )

    def _stored(self, array: np.ndarray) -> ir.Value:
        self._count += 1
        return self._op.initializer(stored(ir.tensor(array)), f"int8/{self._count}")


def _rounded_rows(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    scales = np.abs(rows).max(1, keepdims=True, initial=LEAST_PEAK) / np.float32(127)
    return np.rint(rows / scales).astype(np.int8), scales


def _signs_for(count: int) -> np.ndarray:
    return np.random.default_rng(count).choice(np.array([-1, 1], np.float32), count)


def _finite_shape(value: ir.Value) -> tuple[int, ...]:
    if not np.isfinite(weights := computed_weights(value)).all():
        raise Left("its weights are not finite")
    return weights.shape
