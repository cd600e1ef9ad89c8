"""Portable bodies for training and int8. The standard operators hide their steps, so these scan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from onnx_ir import Value

from onnxseq.graph import checks
from onnxseq.graph.building import FLOAT, Op, dims, full, reshape, shaped, size, transposed, vector
from onnxseq.ops.rnn.body import checked_batch
from onnxseq.ops.rnn.common import Directed, GradientInputs, Inputs, Recurrent
from onnxseq.ops.rnn.lanes import Lanes


class Matrix(Protocol):
    """W or R, as `[directions, depth, columns]`."""

    def times(self, op: Op, steps: Value) -> Value: ...
    def split(self, op: Op, columns: list[int]) -> Sequence[Matrix]: ...


class FloatMatrix(NamedTuple):
    weights: Value

    def times(self, op: Op, steps: Value) -> Value:
        return op.MatMul(steps, self.weights)

    def split(self, op: Op, columns: list[int]) -> list[FloatMatrix]:
        return [FloatMatrix(part) for part in op.Split(self.weights, columns, axis=2, _outputs=2)]


def forward(
    op: Op, layer: Recurrent, inputs: Inputs[Value], W: Matrix, R: Matrix
) -> tuple[Value, ...]:
    (_, hidden, output), count = layer.sizes(inputs), len(layer.reversals)
    lanes = Lanes(op, checked_batch(op, layer, inputs), layer.reversals)
    rows, total = layer.gates * hidden, dims(inputs.x)[0]
    from_input = W.times(op, inputs.x)
    bias = full(op, vector(op, count, 2 * rows), 0, FLOAT) if inputs.B is None else inputs.B
    Wb, Rb = op.Split(op.Unsqueeze(bias, [1]), [rows, rows], axis=2, _outputs=2)
    P = inputs.P and transposed(op, inputs.P)

    def lstm(op: Op, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        h, c = states
        gates, g = op.Split(
            op.Add(given[0], R.times(op, h)), [3 * hidden, hidden], axis=2, _outputs=2
        )
        gates, g = op.Sigmoid(gates), op.Tanh(g)
        i, o, f = op.Split(gates, axis=2, num_outputs=3, _outputs=3)
        new_c = op.Add(op.Mul(f, c), op.Mul(i, g))
        new_h = op.Mul(o, op.Tanh(new_c))
        kept = [op.Concat(gates, g, c, axis=2), h] if layer.save else []
        return [new_h if P is None else op.MatMul(new_h, P), new_c], kept

    def gru(op: Op, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        (h,), (xzr, xn) = states, op.Split(given[0], parts, axis=2, _outputs=2)
        zr = op.Sigmoid(op.Add(op.Add(xzr, Rzr.times(op, h)), bzr))
        z, r = op.Split(zr, axis=2, num_outputs=2, _outputs=2)
        q = op.Add(Rn.times(op, h if layer.reset_after else op.Mul(r, h)), bn)
        n = op.Tanh(op.Add(xn, op.Mul(r, q) if layer.reset_after else q))
        kept = [op.Concat(zr, n, q, axis=2), h] if layer.save else []
        return [op.Add(n, op.Mul(z, op.Sub(h, n)))], kept

    def plain(op: Op, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        h = (op.Relu if layer.relu else op.Tanh)(op.Add(given[0], R.times(op, states[0])))
        return [h], [h, states[0]]

    if layer.cell == "GRU":
        parts = [2 * hidden, hidden]
        (Rzr, Rn), (bzr, bn) = R.split(op, parts), op.Split(Rb, parts, axis=2, _outputs=2)
    from_input = op.Add(from_input, Wb if layer.cell == "GRU" else op.Add(Wb, Rb))
    initial = [inputs.initial_h, inputs.initial_c][: 1 + (layer.cell == "LSTM")]
    (y, *recorded), finals = lanes.run(
        {"LSTM": lstm, "GRU": gru, "RNN": plain}[layer.cell],
        [shaped(from_input, [count, total, rows])],
        initial,
        [output, hidden][: len(initial)],
    )
    flat = vector(op, size(op, inputs.x), count * output)
    results = [reshape(op, op.Transpose(y, perm=[1, 0, 2]), flat, [total, count * output])]
    if layer.final_state:
        results += finals
    if layer.save:
        saved, previous = recorded[-2:]
        results.append(shaped(saved, [count, total, layer.saved_blocks * hidden]))
        results.append(shaped(previous, [count, total, output]))
    return tuple(results)


def backward(op: Op, layer: Directed, inputs: GradientInputs[Value]) -> tuple[Value, ...]:
    shape: Any = dims(inputs.R)
    (count, rows, output), R, P, total = shape, inputs.R, inputs.P, dims(inputs.dy)[0]
    hidden = rows // layer.gates
    lengths = checks.checked_lengths(op, inputs.dy, inputs.lengths, layer.label())
    lanes = Lanes(op, lengths, [not reverse for reverse in layer.reversals])
    dy = op.Reshape(inputs.dy, vector(op, size(op, inputs.dy), count, output), allowzero=1)
    dy = shaped(op.Transpose(dy, perm=[1, 0, 2]), [count, total, output])

    def through_sigmoid(op: Op, d: Value, s: Value) -> Value:
        return op.Mul(d, op.Sub(s, op.Mul(s, s)))

    def through_tanh(op: Op, d: Value, t: Value) -> Value:
        return op.Mul(d, op.Sub(1.0, op.Mul(t, t)))

    def lstm(op: Op, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        gates, g, c = op.Split(given[1], [3 * hidden, hidden, hidden], axis=2, _outputs=3)
        i, o, f = op.Split(gates, axis=2, num_outputs=3, _outputs=3)
        dh = op.Add(states[0], given[0])
        dm = dh if P is None else op.MatMul(dh, P)
        squashed = op.Tanh(op.Add(op.Mul(f, c), op.Mul(i, g)))
        dc = op.Add(states[1], through_tanh(op, op.Mul(dm, o), squashed))
        outer = op.Concat(op.Mul(dc, g), op.Mul(dm, squashed), op.Mul(dc, c), axis=2)
        dgates = op.Concat(
            through_sigmoid(op, outer, gates), through_tanh(op, op.Mul(dc, i), g), axis=2
        )
        return [op.MatMul(dgates, R), op.Mul(dc, f)], [dgates] if P is None else [dgates, dh]

    def gru(op: Op, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        (z, r, n, q), h = op.Split(given[1], axis=2, num_outputs=4, _outputs=4), given[2]
        dh = op.Add(states[0], given[0])
        kept = op.Mul(dh, z)
        dz, dn = (
            through_sigmoid(op, op.Mul(dh, op.Sub(h, n)), z),
            through_tanh(op, op.Sub(dh, kept), n),
        )
        if layer.reset_after:
            dr, through_n = op.Mul(dn, q), op.MatMul(op.Mul(dn, r), Rn)
        else:
            d_reset_state = op.MatMul(dn, Rn)
            dr, through_n = op.Mul(d_reset_state, h), op.Mul(d_reset_state, r)
        dzr = op.Concat(dz, through_sigmoid(op, dr, r), axis=2)
        return [op.Add(op.Add(kept, through_n), op.MatMul(dzr, Rzr))], [op.Concat(dzr, dn, axis=2)]

    def plain(op: Op, states: list[Value], given: list[Value]) -> tuple[list[Value], list[Value]]:
        dh, h = op.Add(states[0], given[0]), given[1]
        dgates = op.Where(op.Greater(h, 0.0), dh, 0.0) if layer.relu else through_tanh(op, dh, h)
        return [op.MatMul(dgates, R)], [dgates]

    per_step = [dy, inputs.saved]
    if layer.cell == "GRU":
        Rzr, Rn = op.Split(R, [2 * hidden, hidden], axis=1, _outputs=2)
        per_step.append(inputs.previous)
    initial = [inputs.d_final_h, inputs.d_final_c][: 1 + (layer.cell == "LSTM")]
    one_round = {"LSTM": lstm, "GRU": gru, "RNN": plain}[layer.cell]
    steps, finals = lanes.run(one_round, per_step, initial, [output, hidden][: len(initial)])
    dgates, *dh = steps[len(initial) :]
    return (
        shaped(dgates, [count, total, rows]),
        *finals,
        *(shaped(d, [count, total, output]) for d in dh),
    )
