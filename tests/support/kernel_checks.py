"""Drives a native library through plain onnxruntime, against the reference."""

from itertools import product

import numpy as np
import onnxruntime

from onnxseq.ops import dense
from onnxseq.ops.attention import Attention, GeneralAttention, GeneralAttentionGrad, Rotary
from onnxseq.ops.dense.functions import ACTIVATIONS
from onnxseq.ops.rnn import GRU, LSTM, RNN, GRUInt8, LSTMInt8, gradient
from onnxseq.ops.rnn.int8 import quantise_weights
from support import assert_close, numbers
from support.attention_inputs import LOWEST, PLAIN_RULES, attention_inputs
from support.dense_inputs import arranged, assert_alike, dense_parts
from support.node_edits import Node

# Around each vector width, and each tile's.
HIDDEN_SIZES = [1, 3, 4, 7, 8, 9, 16, 17, 33, 64, 70, 130, 157]
BATCHES = [[1], [9], [3, 3], [0, 5, 2, 0], [2] * 7, [4] * 55, [40, *range(14), 1, 1, 1]]


def open_with(library, model, threads=1):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.register_custom_ops_library(str(library))
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


def recurrent_inputs(operator, hidden, lengths, rng, *, state=True, projection=None):
    count, rows, output = len(operator.reversals), operator.gates * hidden, projection or hidden
    features = hidden // 2 + 1

    def weight(*shape):
        return numbers(rng, shape) * np.float32(0.7 * hidden**-0.5)

    inputs = [
        numbers(rng, (sum(lengths), features)),
        np.array(lengths, np.int64),
        weight(count, rows, features),
        weight(count, rows, output),
        weight(count, 2 * rows),
        numbers(rng, (count, len(lengths), output)) if state else None,
    ]
    if operator.cell == "LSTM":
        inputs.append(numbers(rng, (count, len(lengths), hidden)) if state else None)
        inputs.append(weight(count, projection, hidden) if projection else None)
    return inputs


def int8_inputs(operator, hidden, lengths, rng, *, full_range=False, **options):
    """`full_range` weights leave no headroom, as those of another quantiser would not."""
    x, lengths, W, R, *rest = recurrent_inputs(operator, hidden, lengths, rng, **options)
    (W, W_scale), (R, R_scale) = quantise_weights(W), quantise_weights(R)
    if full_range:
        W, R = (rng.choice(np.int8([-128, -127, 90, 127]), w.shape) for w in (W, R))
        W_scale, R_scale, x = W_scale / 4, R_scale / 4, np.sign(x)
    return [x, lengths, W, R, W_scale, R_scale, *rest]


def run_any_shape(sessions, library, operator, inputs):
    """The kernels read every size from their inputs, so one session serves all shapes."""
    key = operator, tuple(a is None for a in inputs)
    expected = operator.evaluate(*inputs)
    node = Node.of(operator, inputs, expected)
    if key not in sessions:
        sessions[key] = open_with(library, node.model(), threads=2)
    results = sessions[key].run(None, node.feeds())
    if isinstance(operator, dense.Block):
        assert_alike(operator, results, expected)
    else:
        assert_close(results, expected)
    return results


def check_kernels(library, only_int8=False):
    """A dot product instruction changes only the int8 kernels."""
    if not only_int8:
        check_float_kernels(library)
        check_attention_kernels(library)
        check_backward_kernels(library)
    check_int8_kernels(library)
    check_dense_kernels(library, only_int8)


def check_dense_kernels(library, only_int8):
    rng, sessions = np.random.default_rng(0), {}
    operators = [
        dense.Dense("gelu", norm="layer", epsilon=0.1),
        dense.Dense("relu", transposed=True),
        dense.FeedForward("silu", norm="rms", epsilon=0.1),
        dense.Projections(),
        dense.Norm(epsilon=0.1),
        dense.DenseInt8("gelu_tanh", block=16),
        dense.FeedForwardInt8("gelu", block=128),
        dense.ProjectionsInt8(block=32),
        dense.ProjectionsInt8(block=64),
    ]
    operators = [own for own in operators if "Int8" in type(own).__name__ or not only_int8]
    counts = (1, 2, 3, 4, 5, 6, 7, 13, 50, 101)
    for operator, (index, width) in product(operators, enumerate([*HIDDEN_SIZES, 530])):
        for rows in counts[index % 5 :: 5]:
            parts = dense_parts(operator, rng, [rows], width + index % 2, width, width // 2 + 1)
            run_any_shape(sessions, library, operator, arranged(operator, parts, index % 3 == 0))


def check_attention_kernels(library):
    rng, sessions = np.random.default_rng(0), {}
    for index, head_size in enumerate([1, 7, 16, 32, 40, 64, 80]):
        lengths = np.array([[1, 0, 17, 5, 33], [16, 2, 65, 3], [270, 48]][index % 3])
        q, k, v = numbers(rng, (3, lengths.sum(), 2 * head_size))
        bias, positions = numbers(rng, (1, 2, 9, 9)), rng.integers(0, 9, len(q))
        for rest in ([], [bias, positions]):
            run_any_shape(sessions, library, Attention(2), [q, k, v, lengths, *rest])
        general = GeneralAttention(4, 2, 0.2, 5.0, LOWEST)
        inputs = attention_inputs(general, rng, lengths, head_size, crosses=index % 2)
        run_any_shape(sessions, library, general, inputs)
        inputs = [numbers(rng, (3, 2, 2 * head_size + 1)), *numbers(rng, (2, 3, 2 * head_size))]
        for interleaved in (False, True):
            run_any_shape(sessions, library, Rotary(interleaved), inputs)


def check_backward_kernels(library):
    rng, sessions, seed = np.random.default_rng(0), {}, np.array(5)
    for index, (rows, width) in enumerate([(1, 1), (7, 17), (70, 32), (530, 9), (19, 130)]):
        dy, x = numbers(rng, (2, rows, width)) / 8
        other, weights = numbers(rng, (rows, 20)) / 4, numbers(rng, (20, width))
        run_any_shape(sessions, library, dense.DenseGrad(), [dy, other, weights])
        run_any_shape(sessions, library, dense.DenseGrad(True), [other, dy, weights])
        run_any_shape(sessions, library, dense.NormGrad(epsilon=0.1), [dy, x, weights[0], dy])
        activation = list(ACTIVATIONS)[index]
        run_any_shape(sessions, library, dense.Activation(activation), [32 * x])
        run_any_shape(sessions, library, dense.ActivationGrad(activation), [dy, 32 * x])
    backward = GeneralAttentionGrad(4, 2, 0.2, 5.0, LOWEST, True, 0.25, True, True)
    for index, (lengths, head_size) in enumerate([([1, 0, 17, 5], 7), ([33, 2], 40), ([70], 32)]):
        inputs = attention_inputs(backward, rng, lengths, head_size, PLAIN_RULES, index % 2)
        dy = numbers(rng, inputs[0].shape) / 8
        run_any_shape(sessions, library, backward, [dy, seed, *inputs])


def check_int8_kernels(library):
    """Single steps: after one, a difference in the last bit could round a state the other way."""
    rng, sessions = np.random.default_rng(0), {}
    operators = [
        (LSTMInt8("bidirectional", final_state=True), None),
        (LSTMInt8("reverse"), 19),
        (GRUInt8("bidirectional", linear_before_reset=True, final_state=True), None),
    ]
    for (operator, projection), (index, hidden) in product(operators, enumerate(HIDDEN_SIZES)):
        for count in (1, 2, 3, 4, 5, 6, 7, 13, 55)[index % 3 :: 3]:
            for full_range in (False, True):
                options = {"projection": projection, "full_range": full_range}
                inputs = int8_inputs(operator, hidden, [0] + [1] * count, rng, **options)
                run_any_shape(sessions, library, operator, inputs)


def check_float_kernels(library):
    """Forward, and then backward from what forward saved."""
    rng = np.random.default_rng(0)
    operators = [
        (LSTM("bidirectional", final_state=True), None),
        (LSTM("reverse", final_state=True), 19),
        (GRU("bidirectional", linear_before_reset=True, final_state=True), None),
        (GRU("forward", final_state=True), None),
        (RNN("bidirectional", final_state=True), None),
        (RNN("reverse", "relu"), None),
    ]
    sessions = {}
    for (operator, projection), (index, hidden) in product(operators, enumerate(HIDDEN_SIZES)):
        for lengths in BATCHES[index % 3 :: 3]:
            inputs = recurrent_inputs(
                operator, hidden, lengths, rng, state=index % 2 == 0, projection=projection
            )
            run_any_shape(sessions, library, operator, inputs)
            y, *finals, saved, previous = run_any_shape(
                sessions, library, operator.for_backward(), inputs
            )
            d_finals = [numbers(rng, final.shape) for final in finals if index % 2]
            operands = [saved, previous, inputs[1], inputs[3], numbers(rng, y.shape), *d_finals]
            if projection:
                operands = [*[*operands, None, None][:7], inputs[7]]
            run_any_shape(sessions, library, gradient.of(operator), operands)
