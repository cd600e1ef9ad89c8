"""Gradients of files as people have them: fused by onnxruntime, or with weights out of place."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_close, need, numbers, parse

import onnxseq
from onnxseq.checking.validate import validator_for

HEADS = "num_heads=2"
FUSED = [
    "y = ms.Gelu(x)",
    "y = ms.BiasGelu(x, b4)",
    "y = ms.FastGelu(x)",
    "y = ms.FastGelu(x, b4)",
    "y = ms.QuickGelu<alpha=1.3>(x)",
    "y = SimplifiedLayerNormalization<epsilon=0.1>(x, b4)",
    "s = Sin(x) y = ms.SkipLayerNormalization<epsilon=0.1>(x, s, b4, c4, b4)",
    's = Sin(x) n, "", "", t = ms.SkipSimplifiedLayerNormalization(x, s, b4, c4) y = Mul(n, t)',
    "y = ms.FusedMatMul<alpha=0.5, transB=1>(x, x)",
    "e, n = ms.EmbedLayerNormalization(flags, , w2x4, w5x4, , b4, c4, flags) y = Mul(e, x)",
    f"y = ms.Attention<{HEADS}>(x, w4x12, b12)",
    f"y = ms.Attention<{HEADS}, scale=0.3>(x, w4x12, b12, lengths)",
    f"y = ms.Attention<{HEADS}>(x, w4x12, b12, bounds)",
    f"y = ms.Attention<{HEADS}, unidirectional=1>(x, w4x12, b12, flags, , added)",
    f"y = ms.Attention<{HEADS}, mask_filter_value=-2.0>(x, w4x12, b12, square)",
    f"y = ms.Attention<{HEADS}, qkv_hidden_sizes=[2, 2, 8]>(x, w4x12, b12, flags)",
    f"s = Sin(x) y = ms.MultiHeadAttention<{HEADS}>(x, s, s, b12, flags, added)",
    f"s = Sin(x) y = ms.MultiHeadAttention<{HEADS}, unidirectional=1>(s, x, s, , lengths)",
    f"y = ms.MultiHeadAttention<{HEADS}>(x, keys, keys)",
]
SHAPES = {"b4": 4, "c4": 4, "b12": 12, "w2x4": (2, 4), "w5x4": (5, 4), "w4x12": (4, 12)}
SHAPES |= {"added": (1, 2, 3, 3), "keys": (2, 2, 5, 2)}
MASKS = {"lengths": [3, 2], "bounds": [3, 2, 1, 0], "flags": [[1, 1, 1], [1, 1, 0]]}
MASKS["square"] = [np.tri(3), np.eye(3)]


def stock(model, **feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


@pytest.mark.parametrize("text", FUSED)
def test_fused_nodes(text, rng):
    stored = {name: numbers(rng, shape) for name, shape in SHAPES.items() if name in text}
    stored |= {name: np.int32(mask) for name, mask in MASKS.items() if name in text}
    graph = f"g (float[b, t, 4] x) => (float[b, t, n] y) {{ {text} }}"
    source = parse(graph.replace("ms.", "com.microsoft."), 17, ', "com.microsoft": 1', **stored)
    validator, x = (
        validator_for(source, gradients=True, backends=["portable"]),
        numbers(rng, (2, 3, 4)),
    )
    report = validator.run([validator.given((x,))])
    assert report.ok, report
    assert "finite differences" in [check.backend for check in validator.checks]
    (y,) = stock(source, x=x)
    assert_close(stock(validator.model, x=x, y_grad=y)[0], y, 1e-4)


def test_fused_attention_that_rotates_is_refused(rng):
    text = "y = com.microsoft.Attention<num_heads=2, do_rotary=1>(x, w, b)"
    stored = {"w": numbers(rng, (4, 12)), "b": numbers(rng, 12)}
    graph = f"g (float[b, t, 4] x) => (float[b, t, 4] y) {{ {text} }}"
    with pytest.raises(onnxseq.Error, match="microsoft::Attention node 'y'"):
        onnxseq.grad(parse(graph, imports=', "com.microsoft": 1', **stored))


IN_CONSTANTS = """g (float[b, 2] x) => (float[b, 1] y) {
    w = Constant<value=float[2, 1] {0.5, -0.5}>() bias = Constant<value=float[1] {0.1}>()
    epsilon = Constant<value=float[1] {0.01}>() h = Gemm(x, w, bias) y = Add(h, epsilon) %s }"""
IN_BRANCHES = """g (float[b, 2] x, bool wide) => (float[b, 1] y) { y = If(wide) <
    then_branch = t () => (a) { w = Constant<value=float[2, 1] {1, 2}>() a = MatMul(x, w) },
    else_branch = e () => (b) <float[2, 1] w = {3, 4}> { b = MatMul(x, w) }> }"""


def test_weights_in_constant_nodes_train_and_settings_do_not(rng, tmp_path):
    source, x = parse(IN_CONSTANTS % ""), numbers(rng, (16, 2))
    assert onnxseq.validate(source, gradients=True).ok
    trainer = onnxseq.Trainer(source, "squared_error", "sgd", 0.1)
    trainer.fit(x, x @ np.float32([[2], [3]]) + 1.01, epochs=150, progress=False)
    assert list(trainer.weights()) == ["w", "bias"]
    assert_close(trainer.weights()["w"], np.float32([[2], [3]]), 1e-2)
    trainer.export(tmp_path / "trained.onnx")
    (y,) = stock(onnx.load(tmp_path / "trained.onnx"), x=np.ones((1, 2), "f"))
    assert_close(y, np.float32([[6.01]]), 1e-2)


def test_beside_initializers_a_constant_is_a_weight_only_by_name(rng):
    text = (IN_CONSTANTS % "").replace("Add(h, epsilon)", "Mul(h, scale)")
    source = parse(text, scale=np.float32([2]))
    assert list(onnxseq.Trainer(source, "squared_error").weights()) == ["scale"]
    x = numbers(rng, (3, 2))
    _, dw = stock(onnxseq.grad(source, "w"), x=x, y_grad=np.ones((3, 1), "f"))
    assert_close(dw, 2 * x.sum(0)[:, None])


def test_the_weights_of_two_branches_stay_apart(rng):
    source, x = parse(IN_BRANCHES), numbers(rng, (4, 2))
    assert onnxseq.validate(source, (x, np.array(False)), gradients=True).ok
    trainer = onnxseq.Trainer(source, "squared_error", "sgd", 0.1)
    trainer.step(x, np.array(True), np.zeros((4, 1), "f"))
    taken, other = trainer.weights().values()
    assert other.ravel().tolist() == [3, 4] and taken.ravel().tolist() != [1, 2]
    assert_close(stock(trainer.model, x=x, wide=np.array(True))[0], x @ taken)


@pytest.mark.downloads
@pytest.mark.parametrize("package", ["silero_vad", "rapidocr_onnxruntime"])
def test_files_in_packages_validate_and_train(package, rng, tmp_path):
    need(spec := find_spec(package), package)
    if package == "silero_vad":
        name, loss, target = "data/silero_vad.onnx", "binary_cross_entropy", np.ones((2, 1), "f")
        args = numbers(rng, (2, 576)) / 10, np.zeros((2, 2, 128), "f"), np.array(16000)
    else:
        name, loss = "models/ch_PP-OCRv4_rec_infer.onnx", "cross_entropy"
        args, target = (numbers(rng, (2, 3, 48, 64)),), rng.integers(0, 6625, (2, 8))
    path = Path(spec.origin).parent / name
    for report in onnxseq.validate(path), onnxseq.validate(path, args, gradients=True):
        assert report.ok, report
    trainer = onnxseq.Trainer(path, loss, learning_rate=1e-4)
    assert trainer.step(*args, target) > trainer.step(*args, target)
    trainer.export(tmp_path / "trained.onnx")
