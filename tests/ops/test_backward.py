"""The operators of training: on every backend, and against finite differences."""

import numpy as np
import pytest
from hypothesis import given, settings
from support import assert_close, kernel_checks, node_model, numbers, run_node
from support.attention_inputs import LOWEST, PLAIN_RULES, attention_inputs
from support.dense_inputs import arranged, dense_parts
from support.fuzzing import examples
from support.kernel_cases import CASES

import onnxseq
from onnxseq.ops import dense
from onnxseq.ops.attention import DroppingAttention, GeneralAttention
from onnxseq.ops.dropout import SeededDropout

EXAMPLES = examples(3)
NAMES = ["AttentionGrad", "DroppingAttention", "GeneralAttentionGrad", "SeededDropout"]
NAMES += ["Activation", "ActivationGrad", "DenseGrad", "NormGrad", "GatherGrad", "SumOfSquares"]


@pytest.mark.parametrize("name", NAMES)
def test_the_kernel_and_the_body_follow_the_reference(name):
    @settings(max_examples=EXAMPLES)
    @given(CASES[name])
    def check(case):
        operator, inputs = case
        model, feeds = node_model(operator, *inputs)
        for backend in ("native", "portable"):
            results = onnxseq.Session(model, backend).run(None, feeds)
            assert_close(results, operator.evaluate(*inputs), 1e-4)

    check()


def assert_differentiates(operator, inputs):
    model, feeds = node_model(operator, *inputs)
    model.metadata_props.add(key="onnxseq.signature", value='{"version": 1}')
    report = onnxseq.validate(model, feeds, gradients=True)
    assert report.ok, report


@pytest.mark.parametrize(
    "operator",
    [
        dense.Dense("gelu", norm="layer"),
        dense.Dense("relu", transposed=True),
        dense.FeedForward("silu", norm="rms"),
        dense.FeedForward("gelu_tanh"),
        dense.Projections(),
    ],
    ids=repr,
)
def test_fused_layers_against_finite_differences(operator, rng):
    assert_differentiates(operator, arranged(operator, dense_parts(operator, rng, [2, 3], 4, 5)))


def test_attention_against_finite_differences(rng):
    operator = DroppingAttention(4, 2, 0.3, 2.0, LOWEST, True, 0.3)
    inputs = attention_inputs(operator, rng, [3, 0, 5], 2, PLAIN_RULES)
    inputs[9] = numbers(rng, inputs[9].shape)  # The bias. An infinity has no differences.
    assert_differentiates(operator, [np.array(7), *inputs])


def test_the_bits_of_a_gradient_do_not_depend_on_the_threads(rng):
    operator = GeneralAttention(4, 4)
    inputs = attention_inputs(operator, rng, [70, 90, 3], 16, PLAIN_RULES)
    model, feeds = node_model(operator, *inputs)
    for wrt in (["q", "k", "v"], ["q", "bias", "distance_bias"]):
        backward = onnxseq.grad(model, wrt)
        one, several = (
            kernel_checks.open_with(onnxseq.library_path(), backward, threads).run(
                None, feeds | {"output0_grad": inputs[0]}
            )
            for threads in (1, 3)
        )
        assert_close(several, one, 0)


def test_dropout_keeps_its_share_and_the_mean(backend):
    ones, ratio = np.ones(20_000, np.float32), np.array(0.25, np.float32)
    (a,), (b,) = (
        run_node(SeededDropout(), ones, np.array(n), ratio, backend=backend) for n in (1, 2)
    )
    assert_close(np.unique(a), np.float32([0, 4 / 3]))
    assert (a.mean(), (a * b).mean()) == pytest.approx((1, 1), abs=0.02)
    with pytest.raises(onnxseq.Error, match="Dropout: expected a ratio from 0 to 1"):
        run_node(SeededDropout(), ones, np.array(1), np.array(1.5, np.float32), backend=backend)
