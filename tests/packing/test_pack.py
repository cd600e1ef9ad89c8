"""`pack`, against onnxruntime on the source."""

import json
from importlib.util import find_spec

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, need, numbers, parse, run_python
from support.pack_checks import assert_same, count
from support.pack_sources import Tagger, export_tagger, tiny_encoder, token_feeds

import onnxseq
from onnxseq.api.pack import pack_and_report
from onnxseq.cli import main

slow = pytest.mark.slow
MASKS = [[1, 1, 1, 0, 0, 0], [0, 0, 0, 0, 1, 1], [1, 0, 1, 0, 0, 1], [0] * 6, [1] * 6]
REAL = np.array(MASKS, bool)
LENGTHS = np.array([2, 6, 0, 2, 1])
WITHIN = np.arange(6) < LENGTHS[:, np.newaxis]


@pytest.mark.parametrize(
    "recipe",
    [
        ("Bert", "torchscript", "sdpa"),
        ("MPNet", "torchscript"),
        pytest.param(("DistilBert", "torchscript", "eager", "ForTokenClassification"), marks=slow),
        pytest.param(("Roberta", "torchscript", "sdpa", "ForSequenceClassification"), marks=slow),
        pytest.param(("Bert", "dynamo", "sdpa", "Model", 23), marks=slow),
        pytest.param(("MPNet", "dynamo"), marks=slow),
        pytest.param(("DistilBert", "dynamo", "sdpa"), marks=slow),
        pytest.param(("Roberta", "dynamo", "eager", "ForSequenceClassification"), marks=slow),
    ],
    ids=str,
)
def test_encoders_under_every_kind_of_mask(recipe):
    source = tiny_encoder(*recipe)
    packed, report = pack_and_report(source)
    attentions = count(packed, "Attention") + count(packed, "GeneralAttention")
    assert (attentions, report.packed["MatMul"] >= 12, report.left) == (2, True, [])
    assert_same(source, packed, token_feeds(MASKS), REAL)
    assert_same(source, packed, token_feeds([[0, 0]]), np.zeros((1, 2), bool))
    assert onnxseq.pack(packed) == packed


@pytest.mark.parametrize(
    ("node", "mask"),
    [
        ("Attention<num_heads=2, scale=0.3>(x, W, b, given)", "given = Cast<to=6>(mask)"),
        ("MultiHeadAttention<num_heads=2>(x, x, x, b, given)", "given = Cast<to=6>(mask)"),
    ],
)
def test_onnxruntimes_fused_attention(node, mask, rng):
    source = parse(
        f"""g (float[batch, steps, 4] x, int64[batch, steps] mask) => (float[batch, steps, 4] y) {{
            {mask}
            y = com.microsoft.{node}
        }}""",
        imports=', "com.microsoft": 1',
        W=numbers(rng, (4, 12)),
        b=numbers(rng, 12),
    )
    packed = onnxseq.pack(source)
    assert count(packed, "Attention") == 1
    assert_same(source, packed, {"x": numbers(rng, (5, 6, 4)), "mask": np.array(MASKS)}, REAL)


@pytest.mark.parametrize(("cell", "batch_first"), [("LSTM", True), ("GRU", False), ("RNN", True)])
def test_pytorchs_packed_sequences(cell, batch_first, rng):
    source = export_tagger(Tagger(cell, batch_first=batch_first, num_layers=2, bidirectional=True))
    packed, report = pack_and_report(source)
    assert report.packed == {cell: 2, "Gather": 1, "MatMul": 1, "Add": 1}
    real = WITHIN if batch_first else WITHIN.T
    assert_same(source, packed, {"ids": rng.integers(0, 50, real.shape), "lengths": LENGTHS}, real)
    assert onnxseq.pack(packed) == packed


def lstm(rng, inputs, attributes="", layout=0):
    lead, state = ("batch, steps", "batch, 1") if layout else ("steps, batch", "1, batch")
    return parse(
        f"""g (float[{lead}, 3] x, int32[batch] x_lengths, float[{state}, 2] h)
            => (float[?, ?, ?, 2] y, float[{state}, 2] yh, float[{state}, 2] yc) {{
            y, yh, yc = LSTM<hidden_size=2, layout={layout}{attributes}>(x, W, R, "", {inputs})
        }}""",
        opset=14,
        W=numbers(rng, (1, 8, 3)),
        R=numbers(rng, (1, 8, 2)),
        P=numbers(rng, (1, 6)),
    )


@pytest.mark.parametrize(("lengths", "layout"), [("x_lengths", 0), ('""', 0), ("x_lengths", 1)])
def test_states_and_layouts(lengths, layout, rng):
    source = lstm(rng, f"{lengths}, h, h", ', direction="reverse"', layout)
    packed = onnxseq.pack(source)
    assert count(packed, "LSTM") == 1
    x, h = numbers(rng, (5, 6, 3)), numbers(rng, (5, 1, 2))
    x, h = (x, h) if layout else (x.swapaxes(0, 1).copy(), h.swapaxes(0, 1).copy())
    feeds = {"x": x, "x_lengths": LENGTHS.astype(np.int32), "h": h}
    assert_same(source, packed, feeds, np.ones((0, 0)), "reference" if layout else "portable")


@pytest.mark.parametrize(
    ("inputs", "attributes", "reason"),
    [
        ("x_lengths, h, h, P", "", "peepholes"),
        ("x_lengths", ', activations=["Relu", "Tanh", "Tanh"]', "other activations"),
        ("x_lengths", ", clip=1.0", "clip"),
    ],
)
def test_what_cannot_be_taken_stays(inputs, attributes, reason, rng):
    source = lstm(rng, inputs, attributes)
    packed, report = pack_and_report(source)
    assert packed == source
    assert reason in str(report)
    assert "Nothing to gain" in str(report)


# Each takes `@x`, [batch, steps, 4], to `@y` of the same shape.
BLOCKS = {
    "dense": "@a = MatMul(@x, M) @y = Tanh(@a)",
    "norm": "@y = LayerNormalization(@x, gain)",
    "masked": "@y = Mul(@x, column)",
    "convolution": """@a = Transpose<perm=[0,2,1]>(@x) @b = Conv<pads=[1,1]>(@a, K)
        @y = Transpose<perm=[0,2,1]>(@b)""",
    "centred": "@a = ReduceMean(@x, one) @y = Sub(@x, @a)",
    "over time": "@y = Softmax<axis=1>(@x)",
    "first": "@a = Gather<axis=1>(@x, zero) @b = Unsqueeze(@a, one) @y = Add(@x, @b)",
    "gru": """@a = Transpose<perm=[1,0,2]>(@x) @b = GRU<hidden_size=4>(@a, W, W, "", lengths)
        @c = Squeeze(@b, one) @y = Transpose<perm=[1,0,2]>(@c)""",
    "attention": """@q = Unsqueeze(@x, one) @k = Transpose<perm=[0,1,3,2]>(@q) @s = MatMul(@q, @k)
        @t = Add(@s, bias) @p = Softmax(@t) @m = MatMul(@p, @q) @y = Squeeze(@m, one)""",
    "filled attention": """@q = Unsqueeze(@x, one) @k = Transpose<perm=[0,1,3,2]>(@q)
        @s = MatMul(@q, @k) @c = Cast<to=9>(bias) @f = Neg(large) @t = Where(@c, @f, @s)
        @p = Softmax(@t) @m = MatMul(@p, @q) @y = Squeeze(@m, one)""",
}


def mixed(blocks, pooled):
    rng = np.random.default_rng(0)
    body = " ".join(
        BLOCKS[name].replace("@x", f"v{i}y").replace("@", f"v{i + 1}")
        for i, name in enumerate(blocks)
    )
    last = f"ReduceMean<keepdims=0>(v{len(blocks)}y, one)" if pooled else f"Neg(v{len(blocks)}y)"
    return parse(
        f"""g (float[batch, steps, 4] v0y, int64[batch, steps] mask)
            => (float[batch, {"" if pooled else "steps, "}4] y) {{
            flags = Cast<to=1>(mask) column = Unsqueeze(flags, two)
            counts = ReduceSum<keepdims=0>(mask, one) lengths = Cast<to=6>(counts)
            shut = Sub(flags, unit) keys = Mul(shut, large) bias = Unsqueeze(keys, both)
            {body} y = {last}
        }}""",
        M=numbers(rng, (4, 4)),
        K=numbers(rng, (4, 4, 3)) / 3,
        gain=numbers(rng, 4),
        W=numbers(rng, (1, 12, 4)),
        unit=np.float32(1),
        large=np.float32(1e30),
        zero=0,
        one=[1],
        two=[2],
        both=[1, 2],
    )


@slow
@settings(max_examples=30)
@given(
    st.lists(st.sampled_from([*BLOCKS, "gru", "attention"]), min_size=2, max_size=5), st.booleans()
)
def test_padding_that_reaches_a_result_still_does(blocks, pooled):
    source = mixed(blocks, pooled)
    packed = onnxseq.pack(source)
    assert count(packed, "GRU") == blocks.count("gru")
    feeds = {"v0y": numbers(np.random.default_rng(1), (5, 6, 4)), "mask": WITHIN.astype(np.int64)}
    assert_same(source, packed, feeds, WITHIN)


def test_a_masked_mean_packs_and_an_unmasked_one_says_why_not():
    source = mixed(["filled attention", "dense", "masked"], True)
    packed, x = onnxseq.pack(source), numbers(np.random.default_rng(1), (5, 6, 4))
    assert count(packed, "Attention") == 1
    assert_same(source, packed, {"v0y": x, "mask": np.array(MASKS)}, REAL)
    packed, report = pack_and_report(mixed(["attention", "dense"], True))
    assert count(packed, "Attention") == 0
    assert "reach a result through ReduceMean" in str(report)


def test_a_dynamically_quantised_encoder_is_no_further_from_float32(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    exact, feeds = tiny_encoder("Bert", "torchscript", "sdpa"), token_feeds(np.tile(WITHIN, (8, 1)))
    onnx.save(exact, tmp_path / "exact.onnx")
    quantize_dynamic(tmp_path / "exact.onnx", tmp_path / "int8.onnx", reduce_range=True)
    packed, report = pack_and_report(tmp_path / "int8.onnx")
    assert (report.packed["Attention"], report.packed["MatMulInteger"]) == (2, 12)
    truth, before, after = (
        onnxseq.Session(model).run(None, feeds)[0][feeds["attention_mask"] == 1]
        for model in (exact, tmp_path / "int8.onnx", packed)
    )
    assert np.abs(after - truth).mean() < 1.05 * np.abs(before - truth).mean()


@slow
def test_a_packed_encoder_trains():
    source = tiny_encoder("Bert", "torchscript", "sdpa", "ForSequenceClassification")
    batch, losses = (*token_feeds(MASKS[:3]).values(), np.array([0, 1, 1])), []
    for model in (source, onnxseq.pack(source)):
        trainer = onnxseq.Trainer(model, optimizer="sgd", learning_rate=0.01, threads=1)
        losses.append(np.array([trainer.step(*batch) for _ in range(4)]))
    assert losses[1][-1] < losses[1][0]
    assert_close(losses[1], losses[0], 1e-4)


def test_ragged_inputs_and_outputs():
    source, feeds = tiny_encoder("Bert", "torchscript", "sdpa"), token_feeds(WITHIN[[0, 1, 4]])
    hidden, pooled = onnxseq.Session(source).run(None, feeds)
    sentences = [ids[:n] for ids, n in zip(feeds["input_ids"], [2, 6, 1], strict=True)]
    got = onnxseq.Session(onnxseq.pack(source, ragged=True))(sentences)
    assert_close(got, ([hidden[i, : len(s)] for i, s in enumerate(sentences)], pooled), 1e-4)
    tagger = onnxseq.pack(export_tagger(Tagger(batch_first=False)), ragged=True)
    assert [len(tags) for tags in onnxseq.Session(tagger)(sentences)[0]] == [2, 6, 1]


def test_the_command_keeps_metadata_names_and_external_data(tmp_path, capsys):
    source = onnx.ModelProto()
    source.CopyFrom(tiny_encoder("Bert", "torchscript", "sdpa"))
    source.doc_string = "An encoder"
    source.metadata_props.add(key="licence", value="none")
    products = {n.name for n in source.graph.node if "dense/MatMul" in n.name}
    onnx.save(source, tmp_path / "in.onnx", save_as_external_data=True, location="weights")
    assert (
        main(["pack", str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx"), "--json"]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert report["padded_outputs"] == {"output0": "zero", "output1": "unchanged"}
    assert set(report["speed_up"]) == {"portable", "native"}
    source, packed = onnx.load(tmp_path / "in.onnx"), onnx.load(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size >= (tmp_path / "weights").stat().st_size
    assert (packed.doc_string, packed.metadata_props) == (source.doc_string, source.metadata_props)
    assert products
    # A feed-forward block has the name of its first product.
    lost = products - {node.name for node in packed.graph.node}
    assert lost == {f"/model/encoder/layer.{i}/output/dense/MatMul" for i in (0, 1)}
    assert {t.name for t in source.graph.initializer} <= {t.name for t in packed.graph.initializer}
    assert_same(source, packed, token_feeds(MASKS), REAL)


def test_the_sources_weights_are_never_overwritten(tmp_path, rng):
    source, data = tmp_path / "in.onnx", tmp_path / "out.onnx.data"
    options = {"location": data.name, "size_threshold": 0}
    onnx.save(lstm(rng, "x_lengths"), source, save_as_external_data=True, **options)
    weights = data.read_bytes()
    for output in (tmp_path / "out.onnx", data):
        with pytest.raises(onnxseq.Error, match="holds the weights of"):
            onnxseq.pack(source, output)
    assert (data.read_bytes(), len(list(tmp_path.iterdir()))) == (weights, 2)


OPENVINO = """
import sys, numpy as np
sys.modules["openvino_telemetry"] = None
import openvino
model = openvino.compile_model(sys.argv[1], "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
np.save(sys.argv[3], model(dict(np.load(sys.argv[2])))[0])
"""


@pytest.mark.outside
@pytest.mark.parametrize(
    ("blocks", "rows"),
    [
        (["dense", "gru"], 1),
        (["gru", "attention", "norm"], 5),
        (["attention"], 1),
    ],
)
def test_a_packed_model_on_openvino_once_inlined(blocks, rows, tmp_path, rng):
    need(find_spec("openvino"), "the openvino package")
    packed, files = onnxseq.pack(mixed(blocks, False)), ("model.onnx", "feeds.npz", "y.npy")
    model, inputs, result = (tmp_path / name for name in files)
    onnxseq.export(packed, path=model, inline=True)
    feeds = {"v0y": numbers(rng, (rows, 6, 4)), "mask": WITHIN[:rows].astype(np.int64)}
    np.savez(inputs, **feeds)
    run_python(OPENVINO, model, inputs, result)
    assert_close(np.load(result), onnxseq.Session(packed).run(None, feeds)[0], 1e-4)
