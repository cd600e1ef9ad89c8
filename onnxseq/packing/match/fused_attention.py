"""Finds attention that is one node: ONNX's, or one of onnxruntime's."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxseq.analysis.algebra import Size
from onnxseq.analysis.dataflow import MASK_FILL
from onnxseq.analysis.facts import Facts
from onnxseq.analysis.layout import BATCH, STEPS, Axis, Layout
from onnxseq.errors import Left
from onnxseq.graph.building import BOOL, FLOAT
from onnxseq.model.nodes import attribute, is_used, kind, microsoft, operands
from onnxseq.packing.match.attention import FoundAttention, Term, fixed_size, operand

KINDS = ("Attention", *microsoft("Attention", "QAttention", "MultiHeadAttention"))

# Any other attribute may change the result in a way that the operator lacks.
_READ = ("scale", "num_heads", "q_num_heads", "kv_num_heads", "mask_filter_value")
_ONLY_WITH_OTHERS = ("qk_matmul_output_mode", "past_present_share_buffer", "rotary_embedding_dim")
_NEUTRAL = {
    **dict.fromkeys(("is_causal", "unidirectional", "do_rotary", "softcap"), 0),
    **dict.fromkeys(("left_window_size", "right_window_size"), -1),
    "softmax_precision": FLOAT,
}
_UNLIKE = "it has a cache, or its queries, keys and values differ in shape"


def find(node: ir.Node, facts: Facts) -> FoundAttention:
    if facts.dtype(node.outputs[0]) != FLOAT:
        raise Left("it is not float32")
    if any(map(is_used, node.outputs[1:])):
        raise Left("its weights or its cache are used")
    for name, entry in node.attributes.items():
        is_even = name == "qkv_hidden_sizes" and len(set(entry.value)) <= 1
        if not (is_even or name in _READ + _ONLY_WITH_OTHERS or entry.value == _NEUTRAL.get(name)):
            raise Left(f"it sets {name}")
    return _standard(node, facts) if kind(node) == "Attention" else _microsoft(node, facts)


def _standard(node: ir.Node, facts: Facts) -> FoundAttention:
    q, k, v, mask = operands(node, 4)
    dims = facts.dims(q)
    if any(node.inputs[6:]):
        raise Left("it is given nonpad_kv_seqlen")
    if any(node.inputs[4:]) or not dims == facts.dims(k) == facts.dims(v):
        raise Left(_UNLIKE)
    if len(dims) == 4:
        heads, head_size, steps = fixed_size(dims[1]), fixed_size(dims[3]), dims[2]
        layout: Layout = (BATCH, Axis("", heads), STEPS, Axis("", head_size))
    else:
        heads, steps = attribute(node, "q_num_heads"), dims[1]
        head_size = fixed_size(dims[2]) // heads
        layout = (BATCH, STEPS, Axis("", heads * head_size))
        if attribute(node, "kv_num_heads") != heads:
            raise Left(_UNLIKE)
    terms = []
    if mask is not None:
        _tie(facts, mask, dims[0], steps)
        how = "fill unless" if facts.dtype(mask) == BOOL else "add"
        terms = [Term(how, operand(facts, mask, facts.dims(q)[-2]), -np.inf)]  # type: ignore[arg-type]
    dims, scale = facts.dims(q), attribute(node, "scale", head_size**-0.5)
    reads, sizes = [(x, layout) for x in (q, k, v)], {"B": dims[0], "T": dims[-2]}
    return FoundAttention(node, reads, [layout], sizes, heads, head_size, scale, (), tuple(terms))


def _microsoft(node: ir.Node, facts: Facts) -> FoundAttention:
    inputs, dims = operands(node, 12), facts.dims(node.outputs[0])
    heads, width = attribute(node, "num_heads"), fixed_size(dims[2])
    given, mask, added, others = {
        "Attention": (inputs[:1], inputs[3], inputs[5], [inputs[4], *inputs[6:]]),
        "QAttention": (inputs[:1], inputs[5], None, inputs[8:]),
        "MultiHeadAttention": (inputs[:3], inputs[4], inputs[5], inputs[6:]),
    }[node.op_type]
    shapes = [facts.shape(x) or [] for x in given]
    if any(others) or any(s != dims if len(given) > 1 else s[:2] != dims[:2] for s in shapes):
        raise Left(_UNLIKE)
    for x in filter(None, (added, mask)):
        _tie(facts, x, *dims[:2])
    dims = facts.dims(node.outputs[0])
    terms = [] if added is None else [Term("add", operand(facts, added, dims[1]))]
    if mask is not None:
        if facts.dims(mask) not in (dims[:1], dims[:2]) or facts.observed(mask) is None:
            raise Left("its mask is neither lengths nor [batch, steps]")
        fill = attribute(node, "mask_filter_value", MASK_FILL)
        terms.append(Term("key mask" if facts.dims(mask)[1:] else "lengths", mask, fill))
    reads = [(x, (BATCH, STEPS, Axis("", fixed_size(shapes[0][2])))) for x in given]
    result, sizes = (BATCH, STEPS, Axis("", width)), {"B": dims[0], "T": dims[1]}
    scale = attribute(node, "scale") or (width // heads) ** -0.5
    return FoundAttention(
        node, reads, [result], sizes, heads, width // heads, scale, (), tuple(terms)
    )


def _tie(facts: Facts, mask: ir.Value, batch: Size, steps: Size) -> None:
    """A mask that comes straight from the caller is meant for these rows and keys.

    ONNX also allows a shorter one, which our operator refuses by name.
    """
    dims = facts.dims(mask)
    ends = [(0, batch)] * (len(dims) in (1, 2, 4)) + [(-1, steps)] * (len(dims) > 1)
    for axis, size in ends:
        if any(dims[axis] in (facts.shape(x) or ()) for x in facts.sources(mask)):
            facts.equate(dims[axis], size)
