"""The classes of BigDL that Torch7 lacks, or has with another meaning."""

from __future__ import annotations

from onnxseq.convert.saved import arithmetic, containers, dense, shapes, sizes, tables
from onnxseq.convert.saved.arithmetic import masked, zero_rows
from onnxseq.convert.saved.layer import Rules, SavedLayer
from onnxseq.convert.saved.recurrent import cell
from onnxseq.graph.building import FLOAT, dims, shaped
from onnxseq.nn.flow import Flow, Flows, Refusal
from onnxseq.nn.sequences import Sequences

rules = Rules(BiRecurrent=containers.decorator)


@rules.rule("Narrow")
def narrow(layer: SavedLayer, x: Flows) -> Flows:
    start = layer.module.integer("index", least=1) - 1
    return shapes.narrow(layer, x, start, layer.module.integer("length", 1))


@rules.rule("NarrowTable")
def narrow_table(layer: SavedLayer, x: Flows) -> Flows:
    if layer.module.integer("length", 1) < 0:
        layer.warn(
            "length",
            "with a negative length, BigDL's gradient is all zeros, so the layers before it "
            "learnt nothing through it. The exported model has the true gradient",
        )
    return tables.narrow_entries(layer, x)


@rules.rule("Reverse")
def reverse(layer: SavedLayer, x: Flows) -> Flows:
    return shapes.reverse(layer, layer.tensor(x), layer.module.integer("dim", 1, least=1))


@rules.rule("Sum", "Mean")
def total(layer: SavedLayer, x: Flows) -> Flows:
    """Unlike Torch7's, it skips the batch after resolving a negative dimension, too."""
    x, module = layer.floats(x), layer.module
    dimension = layer.axis(x, module.integer("dimension", 1)) + 1
    y = arithmetic.reduce(layer, x, layer.axis(x, dimension, module.integer("nInputDims", None)))
    return sizes.without_axis(layer.op, y, 0) if x.rank == 1 and module.flag("squeeze", True) else y


@rules.rule("CAddTable", "CSubTable", "CMulTable")
def elementwise(layer: SavedLayer, x: Flows) -> Flows:
    return arithmetic.combine(layer, x, _broadcast)


def _broadcast(layer: SavedLayer, parts: list[Flow]) -> list[Flow]:
    """An axis spreads if it has size 1 in the example, and another entry's has not."""
    scope, rank = layer.scope, max(part.rank for part in parts)
    for index in range(len(parts)):
        while parts[index].rank < rank:
            parts[index] = sizes.with_axis(layer.op, parts[index], 0)
    for along in zip(*(part.shape for part in parts), strict=True):
        ones = [dim for dim in along if sizes.in_example(scope, dim) == 1]
        if len(ones) < len(along):
            sizes.fix(scope, *ones)
    return parts


@rules.rule("LookupTable")
def lookup_table(layer: SavedLayer, x: Flows) -> Flows:
    padding = layer.module.integer("paddingValue", 0) if layer.module.flag("maskZero") else 0
    return dense.lookup(layer, x, first=1, padding=padding or None)


@rules.rule("TimeDistributed")
def time_distributed(layer: SavedLayer, x: Flows) -> Flows:
    x = layer.tensor(x)
    if x.rank < 3:
        raise Refusal(f"expected [batch, time, ...], got an input of rank {x.rank}")
    y = containers.on_rows(layer, x, 2)
    return masked(layer, y, zero_rows(layer, x, 2)) if layer.module.flag("maskZero") else y


@rules.rule("LSTM", "GRU")
def bare_cell(layer: SavedLayer, x: Flows) -> Flows:
    raise Refusal("expected it inside a Recurrent")


@rules.rule("Recurrent")
def recurrent(layer: SavedLayer, x: Flows) -> Flows:
    """Its children are a TimeDistributed Linear, with the input's weights, and the cell."""
    op, kinds = layer.op, [module.kind for _, module in layer.module.walk()]
    if kinds[1:] not in (["TimeDistributed", "Linear", name] for name in ("LSTM", "GRU")):
        raise Refusal("expected an LSTM or a GRU, without dropout or batch normalisation")
    before, linear, step = layer.child(0), layer.child(0).child(0), layer.child(1)
    options = step.module.options
    if (options.get("activation") or "Tanh", options.get("innerActivation") or "Sigmoid") != (
        "Tanh",
        "Sigmoid",
    ):
        raise Refusal("expected a cell whose activations are Tanh and Sigmoid")

    (rows, inputs), hidden = linear.shape("weight", 2), step.shape("weight", 2)[1]
    gates = "icfo" if step.module.kind == "LSTM" else "rzc"
    if rows != len(gates) * hidden:
        raise Refusal(f"expected input weights of {len(gates) * hidden} rows, got {rows}")
    if gates == "icfo":
        R = step.weight("weight", rows, hidden)
    else:
        step.shape("candidate_weight")
        blocks = (
            step.weight("weight", 2 * hidden, hidden),
            step.weight("candidate_weight", hidden, hidden),
        )
        R = shaped(op.Concat(*blocks, axis=0), [rows, hidden])
    W, bias = linear.weight("weight", rows, inputs), linear.weight("bias", rows)

    x = layer.scope.features(layer.tensor(x), inputs)
    if x.rank != 3:
        raise Refusal(f"expected [batch, time, features], got an input of rank {x.rank}")
    batch = Sequences(layer.scope, x)
    values = batch.values
    if before.module.flag("maskZero"):
        layer.warn(
            "maskZero",
            "it was built with maskZero, which BigDL loses on saving. As in BigDL after loading, "
            "an all-zero step adds no input or bias, but still updates the state",
        )
        gaps = zero_rows(layer, Flow(values), 1)
        values = masked(layer, Flow(values), gaps).value
        if bias is not None:  # It becomes the weight of one more input, which is 0 in the gaps.
            filled = op.Unsqueeze(op.Cast(op.Not(gaps), to=FLOAT), [1])
            values = shaped(op.Concat(values, filled, axis=1), [dims(values)[0], inputs + 1])
            W, bias = (
                shaped(op.Concat(W, op.Unsqueeze(bias, [1]), axis=1), [rows, inputs + 1]),
                None,
            )
    return batch.like_input(cell(layer, gates, W, R, bias).run(layer, values, batch.lengths))
