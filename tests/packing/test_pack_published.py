"""`pack` on each kind of file in which models are published, against onnxruntime on the file."""

import numpy as np
import onnx
import pytest
from support import assert_close, numbers, parse
from support.classic_encoder import classic_encoder
from support.pack_checks import assert_same, fused_kinds
from support.pack_sources import token_feeds
from support.product_rows import product_rows
from support.published_files import KINDS

import onnxseq
from onnxseq.analysis.cases import Cases
from onnxseq.api.pack import pack_and_report
from onnxseq.packing.plain import made_plain

REAL = np.arange(20) < np.array([[2], [20], [1], [3]])
FEEDS = token_feeds(REAL) | {"token_type_ids": REAL.astype(np.int64)}
FUSED = {"Norm", "Projections", "Dense", "FeedForward"}


def published(kind):
    return KINDS[kind](classic_encoder())


def states(model):
    return onnxseq.Session(model, threads=1)(**FEEDS)[REAL].astype(np.float32)


def packed_on_real_tokens(source):
    packed, report = pack_and_report(source)
    onnx.checker.check_model(packed, full_check=True)
    assert (packed.graph.input, packed.graph.output) == (source.graph.input, source.graph.output)
    assert set(product_rows(packed, FEEDS)) == {REAL.sum()}
    return packed, report


def test_an_optimised_file_is_fused():
    source = published("fused embedding")
    assert {"EmbedLayerNormalization", "Attention"} <= {node.op_type for node in source.graph.node}
    packed, _ = packed_on_real_tokens(source)
    assert set(fused_kinds(packed)) == FUSED
    assert_close(states(packed), states(source), 1e-4)


def test_float16_is_computed_in_float32():
    source = published("O4")
    packed, report = packed_on_real_tokens(source)
    assert (set(fused_kinds(packed)), "computed in float32" in str(report)) == (FUSED, True)
    assert_close(states(packed), states(source), 5e-3)
    assert onnxseq.pack(packed) == packed


def test_float16_ports_become_ragged(rng):
    source = parse(
        """g (float16[b, t, 4] x, int32[b] lengths) => (float16[t, 1, b, 4] y) {
            a = Transpose<perm=[1,0,2]>(x) y = GRU<hidden_size=4>(a, W, W, "", lengths) }""",
        W=numbers(rng, (1, 12, 4), "float16"),
    )
    x = numbers(rng, (1, 5, 4), "float16")
    (got,) = onnxseq.Session(onnxseq.pack(source, ragged=True))(list(x))
    assert got.dtype == np.float16
    assert_close(got, onnxseq.Session(source)(x, np.int32([5]))[:, :, 0], 2e-3)


@pytest.mark.parametrize("kind", ["Constant nodes", "float16", "bfloat16 weights"])
def test_int8_takes_the_same_weights_however_they_are_stored(kind, rng):
    source = parse(
        """g (int64[b, t] ids, int64[b, t] kinds) => (float[b, t, 32] y) {
            a = Gather(words, ids) b = Gather(few, kinds) c = Add(a, b) y = MatMul(c, M) }""",
        words=numbers(rng, (99, 32)),
        few=numbers(rng, (2, 32)),
        M=numbers(rng, (32, 32)),
    )
    model = onnxseq.pack(KINDS[kind](source), int8=True)
    rows = [tensor.dims[0] for tensor in model.graph.initializer if tensor.data_type == tensor.INT8]
    assert (fused_kinds(model), 99 in rows, len(rows)) == (["DenseInt8"], True, 2)


@pytest.mark.parametrize(
    "kind",
    [
        "MatMulBnb4",
        "dynamic int8, scores too",
        "QDQ",
        "QLinear, int8 activations",
    ],
)
def test_quantised_products_run_on_real_tokens(kind):
    source, truth = published(kind), states(classic_encoder())
    packed, _ = packed_on_real_tokens(source)
    before, after = (np.abs(states(model) - truth).mean() for model in (source, packed))
    assert after < 1.1 * before


@pytest.mark.parametrize(("step", "is_packed"), [(40, True), (0.1, False)])
def test_quantised_scores_keep_their_rounding_and_may_unmask_the_padding(step, is_packed, rng):
    source = parse(
        """g (float[b, t, 4] x, bool[b, t] mask) => (float[b, t, 4] y) {
            p = MatMul(x, M) q = Unsqueeze(p, one) k = Transpose<perm=[0,1,3,2]>(q) s = MatMul(q, k)
            keys = Unsqueeze(mask, both) u = Where(keys, s, least)
            a = QuantizeLinear(u, step, top) b = DequantizeLinear(a, step, top) w = Softmax(b)
            c = QuantizeLinear(w, fine) d = DequantizeLinear(c, fine)
            mixed = MatMul(d, q) y = Squeeze(mixed, one) }""",
        M=numbers(rng, (4, 4)),
        least=np.float32(-1e4),
        step=np.float32(step),
        fine=np.float32(1 / 8),
        top=np.uint8(200),
        one=[1],
        both=[1, 2],
    )
    packed, report = pack_and_report(source)
    assert ("around it are packed" if is_packed else "may get a weight") in str(report)
    feeds = {"x": numbers(rng, (*REAL.shape, 4)), "mask": REAL[:, ::-1]}
    assert product_rows(packed, feeds) == [REAL.sum() if is_packed else REAL.size]
    assert_same(source, packed, feeds, feeds["mask"])


@pytest.mark.parametrize(
    "nodes",
    [
        "y = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, x)",
        "y = com.microsoft.FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(x, x)",
        """a = Flatten<axis=3>(x)
        y = com.microsoft.FusedGemm<activation="LeakyRelu", activation_alpha=0.3>(a, W)""",
        """q = QuantizeLinear(x, step, mid)
        a = com.microsoft.QLinearSigmoid(q, step, mid, step, mid)
        b = com.microsoft.QLinearMul(a, step, mid, q, step, mid, step, mid)
        y = DequantizeLinear(b, step, mid)""",
    ],
)
def test_onnxruntimes_own_nodes_are_spelled_out(nodes, rng):
    source = parse(
        f"g (float[2, 3, 5, 4] x) => (float[?] y) {{ {nodes} }}",
        imports=', "com.microsoft": 1',
        W=numbers(rng, (4, 6)),
        step=np.float32(0.05),
        mid=np.uint8(128),
    )
    source.graph.output[0].type.tensor_type.ClearField("shape")
    plain, x = made_plain(source, Cases(source), None).model, numbers(rng, (2, 3, 5, 4))
    assert not any(node.domain for node in plain.graph.node)
    assert_close(*(onnxseq.Session(model, threads=1)(x) for model in (plain, source)))
