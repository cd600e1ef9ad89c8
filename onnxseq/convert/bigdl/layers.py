"""The classes of BigDL that Torch7 lacks, or has with another meaning."""

from __future__ import annotations

from onnxseq.convert.saved import arithmetic, containers, dense, shapes, sizes, tables
from onnxseq.convert.saved.arithmetic import masked, zero_rows
from onnxseq.convert.saved.recurrent import cell
from onnxseq.convert.saved.site import Rules, Site
from onnxseq.graph.building import FLOAT, dims, shaped
from onnxseq.nn.flow import Flow, Refusal, Tree
from onnxseq.nn.sequences import Sequences

rules = Rules(BiRecurrent=containers.decorator)


@rules("Narrow")
def narrow(site: Site, x: Tree) -> Tree:
    start = site.module.integer("index", least=1) - 1
    return shapes.narrow(site, x, start, site.module.integer("length", 1))


@rules("NarrowTable")
def narrow_table(site: Site, x: Tree) -> Tree:
    if site.module.integer("length", 1) < 0:
        site.warn(
            "length",
            "with a negative length, BigDL's gradient is all zeros, so the layers before it "
            "learnt nothing through it. The exported model has the true gradient",
        )
    return tables.narrow_entries(site, x)


@rules("Reverse")
def reverse(site: Site, x: Tree) -> Tree:
    return shapes.reverse(site, site.tensor(x), site.module.integer("dim", 1, least=1))


@rules("Sum", "Mean")
def total(site: Site, x: Tree) -> Tree:
    """Unlike Torch7's, it skips the batch after resolving a negative dimension, too."""
    x, module = site.floats(x), site.module
    dimension = site.axis(x, module.integer("dimension", 1)) + 1
    y = arithmetic.reduce(site, x, site.axis(x, dimension, module.integer("nInputDims", None)))
    return sizes.without_axis(site.op, y, 0) if x.rank == 1 and module.flag("squeeze", True) else y


@rules("CAddTable", "CSubTable", "CMulTable")
def elementwise(site: Site, x: Tree) -> Tree:
    return arithmetic.combine(site, x, _broadcast)


def _broadcast(site: Site, parts: list[Flow]) -> list[Flow]:
    """An axis spreads if it has size 1 in the example, and another entry's has not."""
    scope, rank = site.scope, max(part.rank for part in parts)
    for index in range(len(parts)):
        while parts[index].rank < rank:
            parts[index] = sizes.with_axis(site.op, parts[index], 0)
    for along in zip(*(part.shape for part in parts), strict=True):
        ones = [dim for dim in along if sizes.in_example(scope, dim) == 1]
        if len(ones) < len(along):
            sizes.fix(scope, *ones)
    return parts


@rules("LookupTable")
def lookup_table(site: Site, x: Tree) -> Tree:
    padding = site.module.integer("paddingValue", 0) if site.module.flag("maskZero") else 0
    return dense.lookup(site, x, first=1, padding=padding or None)


@rules("TimeDistributed")
def time_distributed(site: Site, x: Tree) -> Tree:
    x = site.tensor(x)
    if x.rank < 3:
        raise Refusal(f"expected [batch, time, ...], got an input of rank {x.rank}")
    y = containers.on_rows(site, x, 2)
    return masked(site, y, zero_rows(site, x, 2)) if site.module.flag("maskZero") else y


@rules("LSTM", "GRU")
def bare_cell(site: Site, x: Tree) -> Tree:
    raise Refusal("expected it inside a Recurrent")


@rules("Recurrent")
def recurrent(site: Site, x: Tree) -> Tree:
    """Its children are a TimeDistributed Linear, with the input's weights, and the cell."""
    op, kinds = site.op, [module.kind for _, module in site.module.walk()]
    if kinds[1:] not in (["TimeDistributed", "Linear", name] for name in ("LSTM", "GRU")):
        raise Refusal("expected an LSTM or a GRU, without dropout or batch normalisation")
    before, linear, step = site.child(0), site.child(0).child(0), site.child(1)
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

    x = site.scope.features(site.tensor(x), inputs)
    if x.rank != 3:
        raise Refusal(f"expected [batch, time, features], got an input of rank {x.rank}")
    batch = Sequences(site.scope, x)
    values = batch.values
    if before.module.flag("maskZero"):
        site.warn(
            "maskZero",
            "it was built with maskZero, which BigDL loses on saving. As in BigDL after loading, "
            "an all-zero step adds no input or bias, but still updates the state",
        )
        gaps = zero_rows(site, Flow(values), 1)
        values = masked(site, Flow(values), gaps).value
        if bias is not None:  # It becomes the weight of one more input, which is 0 in the gaps.
            filled = op.Unsqueeze(op.Cast(op.Not(gaps), to=FLOAT), [1])
            values = shaped(op.Concat(values, filled, axis=1), [dims(values)[0], inputs + 1])
            W, bias = (
                shaped(op.Concat(W, op.Unsqueeze(bias, [1]), axis=1), [rows, inputs + 1]),
                None,
            )
    return batch.like_input(cell(site, gates, W, R, bias).run(site, values, batch.lengths))
