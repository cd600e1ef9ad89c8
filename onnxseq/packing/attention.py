"""Finds attention, spelled out or fused, and states its mask as one additive bias."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.facts import Facts, Size, fixed
from onnxseq.analysis.layout import BATCH, STEPS, Axis, Layout
from onnxseq.errors import Left
from onnxseq.graph.building import BOOL, FLOAT, INT64, Op, constant, count_to, size
from onnxseq.graph.emit import emit
from onnxseq.model.nodes import attribute, behind, is_used, kind, operands
from onnxseq.ops.attention import Attention
from onnxseq.packing.frame import Frame
from onnxseq.packing.step import Step

KINDS = (
    "Softmax",
    "Attention",
    *(f"com.microsoft::{name}" for name in ("Attention", "QAttention", "MultiHeadAttention")),
)
_LOWEST = float(np.finfo(np.float32).min)
_ON_SCORES = ("Add", "Mul", "Div", "Where", "Max", "Cast", "Identity")


@dataclass
class Found:
    node: ir.Node
    batch: Size
    steps: Size
    heads: int
    head_size: int
    reads: Sequence[tuple[ir.Value, Layout]]
    result: Layout
    scale: float
    bias: ir.Value
    covers: Sequence[ir.Node] = ()
    #: Makes q, k and v out of `reads`, for nodes that do that themselves.
    project: Callable[..., Sequence[ir.Value]] = field(default=lambda op, *qkv: qkv)

    def step(self, facts: Facts) -> Step:
        width, ratio = self.heads * self.head_size, self.scale * self.head_size**0.5

        def build(op: Op, frame: Frame, *packed: ir.Value) -> list[ir.Value]:
            q, k, v = self.project(op, *packed)
            q = q if math.isclose(ratio, 1, rel_tol=1e-6) else op.Mul(q, constant(op, ratio, FLOAT))
            qkv = [frame.reshape(x, [width], ()) for x in (q, k, v)]
            for x in qkv:
                x.dtype = FLOAT
            bias = facts.view(op, self.bias)
            return [emit(op, Attention(self.heads), *qkv, frame.lengths, bias, frame.positions)]

        layouts = [self.result, *[None] * (len(self.node.outputs) - 1)]
        return Step(self.node, self.reads, layouts, build, self.covers)


class Finder:
    """Adds the nodes that compute each bias. Layers with the same mask share them."""

    def __init__(self, op: Op, facts: Facts) -> None:
        self.op, self.facts = op, facts
        self._shared = functools.cache(lambda make, *arguments: make(*arguments))
        self._key_masks: dict[tuple[ir.Value, Size, float], ir.Value] = {}

    def find(self, node: ir.Node) -> Found | None:
        """None if it is no attention at all."""
        if kind(node) == "Softmax":
            return self._spelled_out(node)
        if any(self.facts.dtype(x) != FLOAT for x in node.outputs[:1]):
            raise Left("it is not float32")
        if any(map(is_used, node.outputs[1:])):
            raise Left("its weights or its cache are used")
        options = ("is_causal", "unidirectional", "do_rotary", "softcap", "qkv_hidden_sizes")
        sizes = attribute(node, "qkv_hidden_sizes", ())
        for name in options[: 5 if len(set(sizes)) > 1 else 4]:
            if attribute(node, name):
                raise Left(f"it sets {name}")
        return self._standard(node) if kind(node) == "Attention" else self._microsoft(node)

    def _spelled_out(self, softmax: ir.Node) -> Found | None:
        scores = operands(softmax, 1)[0]
        shape, weights = self.facts.shape(scores) or [], softmax.outputs[0]
        if attribute(softmax, "axis", -1) not in (-1, len(shape) - 1):
            return None
        covers: list[ir.Node] = [softmax]
        # Before opset 13 a softmax flattened its input, which an upgrade spells out.
        if kind(flatten := scores.producer()) == "Flatten" and len(weights.consumers()) == 1:
            reshape, whole = weights.consumers()[0], self.facts.dims(flatten.inputs[0])
            restores = kind(reshape) == "Reshape" and self.facts.shape(reshape.outputs[0]) == whole
            if restores and whole[-1] == shape[-1]:
                covers += [flatten, reshape]
                scores, weights, shape = flatten.inputs[0], reshape.outputs[0], whole
        if len(shape) < 3:
            return None
        before, last = self._scores(scores, covers), self._mixing(weights, covers)
        if before is None or last is None:
            if shape[-1] == shape[-2] and not fixed(shape[-1]):
                raise Left("its scores or weights pass through an operator that pack cannot follow")
            return None
        product, scale, terms = before
        if len(shape) != 4 or shape[2] != shape[3]:
            raise Left("its scores are not [batch, heads, steps, steps]")
        if self.facts.dtype(scores) != FLOAT:
            raise Left("it is not float32")
        inside = {*covers, last}
        for output in (output for node in covers for output in node.outputs):
            outside = [n for n in output.consumers() if n not in inside and kind(n) != "Shape"]
            if outside or output.is_graph_output():
                raise Left("its scores or weights are used elsewhere")
        (q, q_scale), (k, k_scale) = map(self._unscaled, operands(product, 2))
        v = operands(last, 2)[1]
        dims = self.facts.dims(q)
        if dims[:3] != shape[:3] or self.facts.dims(v) != dims:
            raise Left("its queries and values differ in shape")
        heads, head_size = self._fixed(dims[1]), self._fixed(dims[3])
        if self.facts.dims(k) != [*dims[:2], dims[3], dims[2]]:
            raise Left("its queries and keys differ in shape")
        layout = (BATCH, Axis("", heads), STEPS, Axis("", head_size))
        reads = [(q, layout), (k, (*layout[:2], layout[3], STEPS)), (v, layout)]
        scale, bias = scale * q_scale * k_scale, self._bias(terms)
        return Found(last, dims[0], dims[2], heads, head_size, reads, layout, scale, bias, covers)

    def _scores(
        self, value: ir.Value, covers: list[ir.Node], depth: int = 0
    ) -> tuple[ir.Node, float, list[ir.Value]] | None:
        """Back from the softmax: the product of q and k, its scale, and what is added to it."""
        node = value.producer()
        if node is None or depth > 8 or self.facts.arrays(value) is not None:
            return None
        if kind(node) == "MatMul":
            covers.append(node)
            return node, 1.0, []
        inputs: list[Any] = list(node.inputs)
        for index, x in enumerate(inputs if kind(node) in _ON_SCORES else ()):
            if self.facts.shape(x) != self.facts.shape(value):
                continue
            if (found := self._scores(x, covers, depth + 1)) is None:
                continue
            covers.append(node)
            (product, scale, terms), others = found, inputs[:index] + inputs[index + 1 :]
            if self._passes_on(node):
                return found
            if kind(node) == "Add":
                return product, scale, [*terms, self._term(others[0], self.facts.dims(value))]
            if kind(node) == "Where" and index and (self._scalar(others[1]) or 0) <= -1e4:
                # Scores that were all replaced tie, as they do once the lowest float is added.
                fill = -np.inf if self._scalar(others[1]) == -np.inf else _LOWEST
                mask = self._term(others[0], self.facts.dims(value))
                return product, scale, [*terms, self._shared(self._where, mask, index == 1, fill)]
            if not terms and (factor := self._factor(node, index)) is not None:
                return product, scale * factor, terms
            if kind(node) == "Max" and self._scalar(others[0]) == _LOWEST:
                return found
            return None
        return None

    def _mixing(self, weights: ir.Value, covers: list[ir.Node]) -> ir.Node | None:
        """On from the softmax, to the product with the values."""
        while True:
            users = {kind(n): n for n in weights.consumers() if kind(n) != "Shape"}
            if "MatMul" in users:
                return users["MatMul"] if users["MatMul"].inputs[0] is weights else None
            if set(users) == {"IsNaN", "Where"}:  # Zeros for a query with every key shut.
                node, test = users["Where"], users["IsNaN"]
                condition, fill, otherwise = node.inputs
                if (condition, self._scalar(fill), otherwise) != (test.outputs[0], 0, weights):
                    return None
                covers.append(test)
            elif len(users) != 1 or not self._passes_on(node := next(iter(users.values()))):
                return None
            covers.append(node)
            weights = node.outputs[0]

    def _passes_on(self, node: ir.Node) -> bool:
        if kind(node) == "Dropout":
            training = operands(node, 3)[2]
            return training is None or self._scalar(training) == 0
        same_type = self.facts.dtype(operands(node, 1)[0]) == self.facts.dtype(node.outputs[0])
        return kind(node) in ("Identity", "Cast") and same_type

    def _scalar(self, value: ir.Value | None) -> float | None:
        array = self.facts.constant(value)
        return float(array.item()) if array is not None and array.size == 1 else None

    def _factor(self, node: ir.Node, index: int) -> float | None:
        """What the node multiplies its input `index` by."""
        if kind(node) != "Mul" and (kind(node), index) != ("Div", 0):
            return None
        if not (number := self._scalar(node.inputs[1 - index])) or not math.isfinite(number):
            return None
        return number if kind(node) == "Mul" else 1 / number

    def _unscaled(self, x: ir.Value) -> tuple[ir.Value, float]:
        if (node := x.producer()) is not None:
            for index, source in enumerate(operands(node, 2)):
                factor = self._factor(node, index)
                if factor and self.facts.shape(source) == self.facts.shape(x):
                    return source, factor
        return x, 1.0

    def _standard(self, node: ir.Node) -> Found:
        q, k, v, mask, *cache = operands(node, 7)
        dims = self.facts.dims(q)
        if any(cache) or not dims == self.facts.dims(k) == self.facts.dims(v):
            raise Left("it has a cache, or its queries, keys and values differ in shape")
        if len(dims) == 4:
            heads, head_size, steps = self._fixed(dims[1]), self._fixed(dims[3]), dims[2]
            layout: Layout = (BATCH, Axis("", heads), STEPS, Axis("", head_size))
        else:
            heads, steps = attribute(node, "q_num_heads"), dims[1]
            head_size = self._fixed(dims[2]) // heads
            layout = (BATCH, STEPS, Axis("", heads * head_size))
        terms = [] if mask is None else [self._term(mask, [steps])]
        if mask is not None and self.facts.dtype(mask) == BOOL:
            terms = [self._shared(self._where, terms[0], True, -np.inf)]
        reads, scale = [(x, layout) for x in (q, k, v)], attribute(node, "scale", head_size**-0.5)
        return Found(
            node, dims[0], steps, heads, head_size, reads, layout, scale, self._bias(terms)
        )

    def _microsoft(self, node: ir.Node) -> Found:
        inputs, dims = operands(node, 10), self.facts.dims(node.outputs[0])
        heads, width = attribute(node, "num_heads"), self._fixed(dims[2])
        mask, added, cache = {
            "Attention": (inputs[3], inputs[5], [inputs[4], inputs[6]]),
            "QAttention": (inputs[5], None, inputs[8:]),
            "MultiHeadAttention": (inputs[4], inputs[5], inputs[6:]),
        }[node.op_type]
        given = inputs[: 3 if node.op_type == "MultiHeadAttention" else 1]
        shapes = [self.facts.shape(x) or [] for x in given]
        if any(cache) or any(s != dims if len(given) > 1 else s[:2] != dims[:2] for s in shapes):
            raise Left("it has a cache, or its queries, keys and values differ in shape")
        terms = [] if added is None else [self._term(added, dims[1:2])]
        if mask is not None:
            if self.facts.dims(mask) not in (dims[:1], dims[:2]):
                raise Left("its mask is neither lengths nor [batch, steps]")
            fill = attribute(node, "mask_filter_value", -1e4)
            terms.append(self._key_mask(mask, given[0], fill))

        def project(op: Op, *packed: ir.Value) -> Sequence[ir.Value]:
            now = operands(node, 8)
            if node.op_type == "MultiHeadAttention":
                if now[3] is None:
                    return packed
                biases = op.Split(now[3], num_outputs=3, _outputs=3)
                return [op.Add(x, bias) for x, bias in zip(packed, biases, strict=True)]
            if node.op_type == "Attention":
                qkv = op.MatMul(packed[0], now[1])
            else:
                counts = op.Cast(op.MatMulInteger(packed[0], now[1], *now[6:8]), to=FLOAT)
                qkv = op.Mul(counts, op.Mul(now[3], now[4]))
            qkv = qkv if now[2] is None else op.Add(qkv, now[2])
            return op.Split(qkv, axis=2, num_outputs=3, _outputs=3)

        reads = [(x, (BATCH, STEPS, Axis("", self._fixed(shapes[0][2])))) for x in given]
        scale, layout = attribute(node, "scale") or (width // heads) ** -0.5, (BATCH, STEPS)
        sizes = (dims[0], dims[1], heads, width // heads)
        result, bias = (*layout, Axis("", width)), self._bias(terms)
        return Found(node, *sizes, reads, result, scale, bias, (), project)

    def _key_mask(self, mask: ir.Value, x: ir.Value, fill: float) -> ir.Value:
        op, key = self.op, (mask, self.facts.dims(x)[1], fill)
        if key not in self._key_masks:
            if len(self.facts.dims(mask)) == 1:
                lengths = op.Unsqueeze(op.Cast(mask, to=INT64), [1])
                is_open = op.Less(count_to(op, size(op, x, 1)), lengths)
            else:
                is_open = op.Greater(op.Cast(mask, to=INT64), constant(op, 0, INT64))
            self._key_masks[key] = self._where(op.Unsqueeze(is_open, [1, 2]), True, fill)
        return self._key_masks[key]

    def _term(self, value: ir.Value, scores: Sequence[Size]) -> ir.Value:
        """An operand of the scores, with four axes, and not expanded further than it must be."""
        if self.facts.arrays(value) is None:
            raise Left("what it adds to its scores is computed by the network")
        smaller = behind(value, "Expand", "Identity")
        if (self.facts.shape(smaller) or [])[-1:] == scores[-1:]:
            value = smaller
        elif self.facts.dims(value)[-1:] != scores[-1:]:
            raise Left("what it adds to its scores is the same for every key")
        return self._shared(self._four_axes, value)

    def _four_axes(self, value: ir.Value) -> ir.Value:
        missing = list(range(4 - len(self.facts.dims(value))))
        return self.op.Unsqueeze(value, missing) if missing else value

    def _where(self, condition: ir.Value, opens: bool, fill: float) -> ir.Value:
        choices = [constant(self.op, number, FLOAT) for number in (0, fill)]
        return self.op.Where(condition, *(choices if opens else choices[::-1]))

    def _bias(self, terms: Sequence[ir.Value]) -> ir.Value:
        if not terms:
            raise Left("it has no mask, so every position counts")
        return self._shared(self._sum, *terms)

    def _sum(self, *terms: ir.Value) -> ir.Value:
        return functools.reduce(self.op.Add, terms)

    def _fixed(self, size: Size) -> int:
        if not (number := fixed(size)):
            raise Left("the number or the size of its heads varies")
        return number
