"""The losses that sum over paths. Where an output is decoded, they judge the decoder's inputs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir import Value

from onnxseq.analysis.padding import real_in_graph, within
from onnxseq.analysis.roles import Role, markers_among, roles_of
from onnxseq.errors import Error
from onnxseq.graph import checks
from onnxseq.graph.building import (
    FLOAT,
    INT64,
    cast,
    dims,
    dtype_of,
    largest,
    rank,
    shaped,
    size,
)
from onnxseq.graph.emit import emit
from onnxseq.model.editor import claim
from onnxseq.model.nodes import RESHAPES, attribute, behind, kind, operands
from onnxseq.model.signature import Port, Signature, leaves
from onnxseq.ops.crf import CRFLikelihood
from onnxseq.ops.ctc import CTCLoss
from onnxseq.ops.ctc.operators import NO_BLANK
from onnxseq.ops.variable_length import FromPadded
from onnxseq.training.logits import logits_of
from onnxseq.training.losses import TARGET, Loss, Prediction, mean_of

_VITERBI, _TO_PADDED = "onnxseq.crf::CRFViterbi", "onnxseq.variable_length::ToPadded"
DECODERS = {
    "crf": (_VITERBI, "onnxseq.crf::CRFMarginals"),
    "ctc": ("onnxseq.ctc::CTCGreedy", "onnxseq.ctc::CTCBeamSearch"),
}
_ADVICE = {
    "crf": ", so no forbidden transition in the tags",
    "ctc": ", so targets that fit their frames, or zero_infinity=True",
}


def advice(loss: object) -> str:
    """What it takes for this loss to be finite."""
    return _ADVICE.get(loss, "") if isinstance(loss, str) else ""


def decoded_output(
    graph: ir.Graph, calls: Signature, loss: object, name: str | None
) -> Port | None:
    """The first output, or the one named, that comes from a decoder for this loss."""
    if not isinstance(loss, str) or loss not in DECODERS:
        return None
    names = {y.name for y in graph.outputs if _decoder_of(y, loss) and name in (None, y.name)}
    port = next((port for port in leaves(calls.outputs) if port.name in names), None)
    if port is None and loss == "crf":
        judged = name or "an output"
        raise Error(f"crf: expected {judged} to be the result of nn.CRF or pytorch-crf's decode")
    return port


def _decoder_of(y: Value, loss: str) -> ir.Node | None:
    node = behind(y, *RESHAPES, "Cast", _TO_PADDED).producer()
    return node if kind(node) in DECODERS[loss] else None


def crf(prediction: Prediction) -> Loss:
    """Minus the log likelihood of the tags, averaged over the sequences."""
    op, y = prediction.op, prediction.y
    decoder: Any = _decoder_of(y, "crf")
    x, lengths, *weights = decoder.inputs
    if kind(behind(y, *RESHAPES, "Cast").producer()) == _TO_PADDED:
        tags, port = prediction.target(TARGET, INT64, [None, None], ragged=False)
        tags = emit(op, FromPadded(), tags, lengths)
    else:
        tags, port = prediction.target_like(y, INT64, rank(y) - (kind(decoder) != _VITERBI))
        tags = shaped(op.Reshape(tags, [-1]), [None])
    losses = op.Neg(emit(op, CRFLikelihood(), x, lengths, *weights, tags))
    return mean_of(op, losses, op.Size(losses), port)


def ctc(
    prediction: Prediction, source: onnx.ModelProto, blank: int | None, zero_infinity: bool
) -> Loss:
    """Each sequence's loss per label of its target, averaged: PyTorch's reduction `mean`."""
    op = prediction.op
    if decoder := _decoder_of(prediction.y, "ctc"):
        if blank not in (None, own := attribute(decoder, "blank", 0)):
            raise Error(f"ctc: the model decodes with the blank {own}, and blank is {blank}")
        (x, lengths), blank = operands(decoder, 2), own
        x = logits_of(op, x, "Softmax")
    else:
        x, lengths = _frames(prediction, roles_of(source, Signature.of(source)))
    operator = CTCLoss(blank or 0, zero_infinity)
    port = Port(TARGET, np.dtype(np.int64), (None,), ragged=True)
    claim(prediction.graph, list(port.names))
    labels, counts = (ir.val(name, INT64, [f"{name}_dim0"]) for name in port.names)
    prediction.graph.inputs.extend([labels, counts])
    is_blank = op.Equal(labels, op.Mod(operator.blank, size(op, x, 1)))
    labels = checks.guard(op, labels, is_blank, "ctc", f"{NO_BLANK}, so without padding")
    scores = shaped(op.LogSoftmax(cast(op, x, FLOAT)), dims(x))
    losses = emit(op, operator, scores, lengths, labels, counts)
    losses = op.Div(losses, op.Cast(op.Max(counts, 1), to=FLOAT))
    return mean_of(op, losses, op.Size(losses), port)


def _frames(prediction: Prediction, roles: Sequence[Role]) -> tuple[Value, Value]:
    """The logits of an output of scores, as a ragged batch."""
    op, port, x = prediction.op, prediction.port, logits_of(prediction.op, prediction.y, "Softmax")
    if rank(x) != 3 - port.ragged:
        raise Error(
            f"ctc: expected {port.name} to be [batch, frames, classes], "
            "a ragged batch of [frames, classes], or the result of nn.CTCDecode"
        )
    if port.ragged:
        return x, prediction.outputs[port.lengths]
    leading = [dims(given)[0] for given in prediction.graph.inputs if given.shape]
    first, second = (
        not isinstance(d, int) and d.value is not None and d in leading
        for d in dims(prediction.y)[:2]
    )
    if second and not first:
        x = op.Transpose(x, perm=[1, 0, 2])
    counts = [y for y in prediction.graph.outputs if dtype_of(y).is_integer() and rank(y) == 1]
    if len(counts) > 1:
        names = ", ".join(str(y.name) for y in counts)
        raise Error(f"ctc: expected at most one output that may count the frames, got {names}")
    lengths = cast(op, counts[0], INT64) if counts else _marked_lengths(prediction, roles, x)
    return emit(op, FromPadded(), x, lengths), lengths


def _marked_lengths(prediction: Prediction, roles: Sequence[Role], x: Value) -> Value:
    """What the inputs say of the padding, which holds for `x` if it has a frame for each step."""
    op, inputs = prediction.op, {given.name: given for given in prediction.graph.inputs}
    frames, markers = size(op, x, 1), markers_among(roles)
    whole = shaped(op.Expand(frames, size(op, x, 0)), [None])
    timed = [role for role in (*markers, *roles) if role.time_axes() and not role.port.ragged]
    if not (markers and timed):
        return whole
    steps = size(op, inputs[timed[0].port.name], timed[0].time_axes()[0])
    real = real_in_graph(op, markers[0], inputs[markers[0].port.name], steps)
    lengths = shaped(op.ReduceSum(op.Cast(real, to=INT64), [1], keepdims=0), [None])
    is_padded = checks.differs(op, lengths, steps)
    fits = op.Or(op.Equal(frames, steps), op.Equal(frames, largest(op, lengths)))
    fits = op.And(fits, op.Not(checks.any_of(op, op.Xor(real, within(op, lengths, steps)))))
    expected = "a frame for each step and padding at the end, or an output that counts the frames"
    lengths = checks.guard(op, lengths, op.And(is_padded, op.Not(fits)), "ctc", expected)
    return shaped(op.Where(is_padded, lengths, whole), [None])
