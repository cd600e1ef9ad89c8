"""Finds attention that is one node: ONNX's, or one of onnxruntime's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from onnxseq.analysis.algebra import Size, number
from onnxseq.analysis.dataflow import MASK_FILL
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import BATCH, STEPS, Axis, Layout
from onnxseq.errors import Left
from onnxseq.graph.building import BOOL, FLOAT
from onnxseq.model.nodes import attribute, is_used, kind, microsoft, operands
from onnxseq.ops.attention.body import LOWEST
from onnxseq.packing.match.assembly import Assembly
from onnxseq.packing.match.attention import (
    UNLIKE,
    Cache,
    FoundAttention,
    StaysPadded,
    fixed_size,
    term_of,
)
from onnxseq.packing.match.formulas import Grid
from onnxseq.packing.match.gates import Gate
from onnxseq.packing.match.masking import Masking, Term
from onnxseq.packing.match.operands import Operand, Scale, traced

KINDS = (
    "Attention",
    *microsoft("Attention", "QAttention", "MultiHeadAttention", "GroupQueryAttention"),
)

# Any other attribute may change the result in a way that the operator lacks.
_READ = ("scale", "num_heads", "q_num_heads", "kv_num_heads", "mask_filter_value", "softcap")
_WINDOW = ("is_causal", "unidirectional", "left_window_size", "right_window_size")
_ONLY_WITH_OTHERS = ("qk_matmul_output_mode", "past_present_share_buffer", "rotary_embedding_dim")
_NEUTRAL = {"do_rotary": 0, "softmax_precision": FLOAT}
_KEYS = (BATCH, Axis("K"))


def find(node: ir.Node, assembly: Assembly) -> FoundAttention:
    if any(map(is_used, node.outputs[3:])):
        raise Left("its weights are used")
    if node.op_type == "GroupQueryAttention":
        return _group_query(node, assembly.facts)
    if assembly.facts.dtype(node.outputs[0]) != FLOAT:
        raise Left("it is not float32")
    for name, entry in node.attributes.items():
        is_even = name == "qkv_hidden_sizes" and len(set(entry.value)) <= 1
        is_known = name in _READ + _WINDOW + _ONLY_WITH_OTHERS
        if not (is_even or is_known or entry.value == _NEUTRAL.get(name)):
            raise Left(f"it sets {name}")
    if kind(node) == "Attention":
        return _standard(node, assembly)
    return (_multi_head if node.op_type == "MultiHeadAttention" else _projecting)(node, assembly)


def _standard(node: ir.Node, assembly: Assembly) -> FoundAttention:
    facts, (*qkv, mask, past_keys, past_values, lengths) = assembly.facts, operands(node, 7)
    if lengths is not None:
        raise Left("it is given nonpad_kv_seqlen")
    if attribute(node, "softcap", 0) < 0:
        raise Left("it sets softcap")
    dims = facts.dims(qkv[0])
    heads = fixed_size(dims[1]) if len(dims) == 4 else attribute(node, "q_num_heads")
    parts = _Parts(node, assembly, qkv, (past_keys, past_values), heads, mask)
    if mask is not None:
        parts.add("fill unless" if facts.dtype(mask) == BOOL else "add", mask)
    left, right = (attribute(node, f"{side}_window_size", -1) for side in ("left", "right"))
    window = Gate((), -left if left >= 0 else -math.inf, right if right >= 0 else math.inf)
    window = window.both(Gate(high=0) if attribute(node, "is_causal") else Gate())
    if window.has_window:
        if parts.grid.past and not past_keys:  # It would count from the first key.
            raise Left("it is causal, and its cache is outside it")
        parts.terms.append(Term("window", number=-math.inf, window=window))
    return parts.found(attribute(node, "scale"), cap=float(attribute(node, "softcap", 0)))


def _multi_head(node: ir.Node, assembly: Assembly) -> FoundAttention:
    facts, (*qkv, bias, mask, added, past_keys, past_values) = assembly.facts, operands(node, 8)
    ranks = [len(facts.shape(x) or ()) for x in qkv]
    if any(node.inputs[8:]) or ranks not in ([3, 3, 3], [3, 4, 4]) or (bias and 4 in ranks):
        raise Left(UNLIKE)
    heads = attribute(node, "num_heads")
    parts = _Parts(
        node, assembly, qkv, (past_keys, past_values), heads, added, mask, is_last=not bias
    )
    parts.add_microsofts(added, mask)
    return parts.found(attribute(node, "scale") or None, weights=[bias])


def _projecting(node: ir.Node, assembly: Assembly) -> FoundAttention:
    x, *inputs = operands(node, 12)
    weights, mask, added, others = {
        "Attention": (inputs[:2], inputs[2], inputs[4], [inputs[3], *inputs[5:]]),
        "QAttention": ([*inputs[:4], *inputs[5:7]], inputs[4], None, inputs[7:]),
    }[node.op_type]
    if any(others) or any(map(is_used, node.outputs[1:])):
        raise Left("it has a cache of keys and values in one tensor")
    y, heads = node.outputs[0], attribute(node, "num_heads")
    parts = _Parts(node, assembly, [y] * 3, (None, None), heads, added, mask, is_last=False)
    parts.add_microsofts(added, mask)
    found = parts.found(attribute(node, "scale") or None, weights=weights)
    found.reads = [(x, (BATCH, STEPS, Axis("", fixed_size(assembly.facts.dims(x)[2]))))]
    return found


def _group_query(node: ir.Node, facts: Facts) -> StaysPadded:
    """Where it puts a row's steps in its cache depends on that row's length, so it stays."""
    (batch, steps, width), heads = facts.dims(node.outputs[0]), attribute(node, "num_heads")
    presents = [y for y in node.outputs[1:3] if is_used(y)]
    if not attribute(node, "causal", 1) or any(
        kind(n) != "Shape" for y in presents for n in y.consumers()
    ):
        raise Left("it is not causal, or its cache is read by other nodes")
    key_heads, head_size = attribute(node, "kv_num_heads"), fixed_size(width) // heads
    by_head = (BATCH, Axis("", key_heads), STEPS, Axis("", head_size))
    given = [x for x in operands(node, 3) if x is not None]
    return StaysPadded(
        node,
        [(x, (BATCH, STEPS, Axis("", fixed_size(facts.dims(x)[-1])))) for x in given],
        [(BATCH, STEPS, Axis("", heads * head_size))],
        heads=heads,
        key_heads=key_heads,
        head_size=head_size,
        scale=Scale(),
        terms=(),
        masking=Masking(Grid(batch, steps, steps, number(0)), gate=Gate(high=0)),
        caches=[Cache(None, y, by_head) for y in presents],
        weights=node.inputs[3:],
        why="it keeps its own cache, so only the nodes around it are packed",
    )


class _Parts:
    """Unless the operands are `is_last`, the node does more to them before it multiplies them."""

    def __init__(
        self,
        node: ir.Node,
        assembly: Assembly,
        qkv: Sequence[ir.Value],
        pasts: Sequence[ir.Value | None],
        heads: int,
        *masks: ir.Value | None,
        is_last: bool = True,
    ) -> None:
        self.node, self.assembly, self.facts, self.heads = node, assembly, assembly.facts, heads
        self.terms: list[Term] = []
        facts, (q, k, v) = assembly.facts, qkv
        for x in (k, v, *filter(None, pasts)):
            facts.equate(facts.dims(x)[0], facts.dims(q)[0])
        facts.equate(facts.dims(v)[-2], facts.dims(k)[-2])
        if all(pasts):
            facts.equate(*(facts.dims(x)[2] for x in filter(None, pasts)))
        for mask in filter(None, masks):
            self._tie(mask, self._grid(q, k, pasts[0]))
        grid, self.result = self._grid(q, k, pasts[0]), self._layout(node.outputs[0], "Q")
        self.head_size = math.prod(axis.size for axis in self._layout(q, "Q")) // heads
        self.qkv = [Operand(x, self._layout(x, steps)) for x, steps in zip(qkv, "QKK", strict=True)]
        self.grid, self.caches = grid, self._caches(pasts, grid)
        if is_last and not self.caches:
            own = [
                traced(x.value, x.layout, self.head_size, facts, grid.sizes, False)
                for x in self.qkv
            ]
            self.grid, new, self.caches = assembly.before_cache(own[1:], grid, [node])
            self.qkv = [own[0], *new]

    def add(self, how: str, mask: ir.Value) -> None:
        scores = (BATCH, Axis("", self.heads), Axis("Q"), Axis("K"))
        fill = 1.0 if how == "add" else -math.inf
        self.terms.append(term_of(how, mask, scores, fill, self.facts, self.grid.sizes))

    def add_microsofts(self, added: ir.Value | None, mask: ir.Value | None) -> None:
        """In the order of onnxruntime's kernel, which joins its masks before it adds them."""
        facts, fill = self.facts, attribute(self.node, "mask_filter_value", MASK_FILL)
        if mask is not None:
            layout = _KEYS[: len(facts.dims(mask))]
            if facts.dims(mask) != [self.grid.batch, self.grid.keys][: len(layout)]:
                raise Left("its mask is neither lengths nor [batch, steps]")
            self.terms.append(Term("key mask" if layout[1:] else "lengths", mask, layout, fill))
        if attribute(self.node, "unidirectional"):
            if self.grid.keys != self.grid.queries + self.grid.past:
                raise Left("it is causal, and its keys are of another batch")
            self.terms.append(Term("window", number=LOWEST, window=Gate(high=0)))
        if added is not None:
            self.add("add", added)

    def found(self, scale: float | None, **parts: Any) -> FoundAttention:
        if self.qkv[0].width != math.prod(axis.size for axis in self.result):
            raise Left(UNLIKE)
        parts["scale"] = Scale(self.head_size**-0.5 if scale is None else scale)
        given = (self.qkv, self.result, self.grid, self.head_size, self.terms, self.caches)
        return self.assembly.attention(self.node, *given, **parts)

    def _grid(self, q: ir.Value, k: ir.Value, past: ir.Value | None) -> Grid:
        dims, earlier = self.facts.dims(q), self.facts.dims(past)[2] if past else number(0)
        return Grid(dims[0], dims[-2], earlier + self.facts.dims(k)[-2], earlier)

    def _layout(self, x: ir.Value, steps: str) -> Layout:
        _, *heads, _, last = self.facts.dims(x)
        return (
            BATCH,
            *(Axis("", fixed_size(n)) for n in heads),
            Axis(steps),
            Axis("", fixed_size(last)),
        )

    def _caches(self, pasts: Sequence[Any], grid: Grid) -> list[Cache]:
        presents = [y if is_used(y) else None for y in self.node.outputs[1:3]] + [None] * 2
        if not any(pasts) and not any(presents):
            return []
        is_read = any(kind(user) != "Shape" for y in presents if y for user in y.consumers())
        if is_read or bool(pasts[0]) != bool(pasts[1]) or grid.keys != grid.queries + grid.past:
            raise Left("its cache is read by other nodes, or holds keys of another batch")
        heads, size = Axis("", self.qkv[1].width // self.head_size), Axis("", self.head_size)
        return [
            Cache(*pair, (BATCH, heads, STEPS, size)) for pair in zip(pasts, presents, strict=False)
        ]

    def _tie(self, mask: ir.Value, grid: Grid) -> None:
        """A mask that comes straight from the caller is meant for these rows and keys.

        ONNX also allows a shorter one, which the packed model refuses.
        """
        facts, dims = self.facts, self.facts.dims(mask)
        ends: list[tuple[int, Size]] = [(0, grid.batch)] * (len(dims) in (1, 2, 4))
        for axis, size in ends + [(-1, grid.keys)] * (len(dims) > 1):
            if any(dims[axis] in (facts.shape(x) or ()) for x in facts.sources(mask)):
                facts.equate(dims[axis], size)
