"""`pack` frees a batch that is fixed at 1. Each row must get what the source gives it alone."""

import numpy as np
import onnx
import pytest
import torch
from support import assert_close, numbers, parse
from support.classic_encoder import classic_encoder
from support.pack_sources import Tagger, token_feeds, torchscript
from support.product_rows import product_rows
from support.published_files import KINDS

import onnxseq
from onnxseq.analysis.cases import Cases
from onnxseq.api.pack import pack_and_report
from onnxseq.packing.batch import rules
from onnxseq.packing.batch.freer import free_batch

LENGTHS = np.array([2, 6, 1])
REAL = np.arange(6) < LENGTHS[:, np.newaxis]


def rows_alone(source, feeds, axes):
    session = onnxseq.Session(source, "portable", 1)
    rows = [session.run(None, {n: x[i : i + 1] for n, x in feeds.items()}) for i in range(3)]
    return [
        np.concatenate(own, axis) for own, axis in zip(zip(*rows, strict=True), axes, strict=True)
    ]


def model_of(nodes, output="[1, ?, ?]"):
    rng = np.random.default_rng(0)
    return parse(
        f"g (float[1, t, 4] x, int64[1, t] ids) => (float{output} y) {{ {nodes} }}",
        M=numbers(rng, (4, 4)),
        K=numbers(rng, (4, 4, 1)),
        v=numbers(rng, 4),
        token=numbers(rng, (1, 1, 4)),
        first=0,
        zero=[0],
        one=[1],
        two=[2],
        last=[-1],
        flat=[-1, 4],
        back=[1, -1, 4],
        heads=[0, 0, 2, 2],
        twice=[1, 2, 1],
        margins=[0, 1, 0, 0, 2, 0],
    )


def test_an_encoder_is_freed_and_then_packed():
    source = classic_encoder(batch=1)
    packed, report = pack_and_report(source)
    onnx.checker.check_model(packed, full_check=True)
    assert "freed" in str(report)
    feeds = token_feeds(REAL) | {"token_type_ids": REAL.astype(np.int64)}
    assert set(product_rows(packed, feeds)) == {REAL.sum()}
    (expected,), session = rows_alone(source, feeds, [0]), onnxseq.Session(packed)
    assert_close(session(**feeds)[REAL], expected[REAL], 1e-4)
    assert_close(session(**{name: x[1:2] for name, x in feeds.items()}), expected[1:2], 1e-4)
    assert onnxseq.pack(packed) == packed


def test_a_recurrence_is_freed_with_its_sort_and_its_states():
    torch.manual_seed(0)
    tagger, axes = Tagger(bidirectional=True), {1: "steps"}
    example = (torch.ones(1, 3, dtype=torch.int64), torch.tensor([3]))
    source = torchscript(tagger, example, {"ids": axes, "lengths": {}}, {"tags": axes, "state": {}})
    packed, report = pack_and_report(source)
    assert report.packed["LSTM"] == 1
    ids = token_feeds(REAL)["input_ids"]
    tags, state = (y.detach().numpy() for y in tagger(torch.tensor(ids), torch.tensor(LENGTHS)))
    got = onnxseq.Session(packed)(ids, LENGTHS)
    assert_close((got[0][REAL], got[1]), (tags[REAL], state), 1e-4)


SPELLINGS = [
    "a = Reshape(x, flat) b = Gemm<transB=1, alpha=2.0, beta=0.5>(a, M, v) y = Reshape(b, back)",
    "a = Squeeze(x, zero) b = Softmax<axis=0>(a) c = CumSum(b, first) y = Unsqueeze(c, zero)",
    "a = Concat<axis=1>(token, x) b = Tile(a, twice) c = Pad(b, margins) y = Trilu(c)",
    "a = Transpose<perm=[0,2,1]>(x) b = Conv(a, K) c = MatMul(x, b) y = MatMul(c, x)",
    """a = Reshape(x, heads) b = Flatten<axis=2>(a) c = MatMul(b, v) d = Unsqueeze(c, one)
    y = Mul(token, d)""",
    "a = Gather<axis=1>(x, ids) y = Squeeze(a, one)",
    "a = Gather<axis=1>(M, ids) y = Transpose<perm=[1,2,0]>(a)",
    "a = Unsqueeze(ids, two) y = GatherND<batch_dims=1>(x, a)",
    "a = Unsqueeze(ids, two) y = GatherElements<axis=2>(x, a)",
    'a = Einsum<equation="btf,bsf->bts">(x, x) y, i = TopK(a, one)',
    "a = Transpose<perm=[1,0,2]>(x) b = ReduceMax(a, zero) y = Sub(x, b)",
    "a = Shape(x) b = Expand(v, a) c, d = Split<axis=2, num_outputs=2>(x) y = Concat<axis=2>(d, b)",
]


@pytest.mark.parametrize("nodes", SPELLINGS)
def test_each_operator_gives_a_row_what_it_gave(nodes, rng):
    source = model_of(nodes)
    freed = free_batch(source, Cases(source), None).model
    feeds = {"x": numbers(rng, (3, 6, 4)), "ids": rng.integers(0, 4, (3, 6))}
    got = onnxseq.Session(freed, "portable", 1).run(None, feeds)
    assert_close(got, rows_alone(source, feeds, [0]))


@pytest.mark.parametrize(
    ("nodes", "output", "reason"),
    [
        ("a = ReduceMean(x, zero) y = Sub(x, a)", "[1, ?, ?]", "ReduceMean 'a' works across"),
        ("y = Softmax<axis=0>(x)", "[1, ?, ?]", "Softmax 'y' works across the rows"),
        ("y = Squeeze(x, zero)", "[?, ?]", "the output y has no axis for it"),
        ("a = NonZero(x) y = Cast<to=1>(a)", "[?, ?]", "NonZero 'a' is not known"),
        ("a = Gather<axis=1>(ids, first) y = Slice(x, zero, a, one)", "[1, ?, ?]", "depends on"),
        ("a = Squeeze(x) y = Unsqueeze(a, zero)", "[1, ?, ?]", "another rank"),
    ],
)
def test_a_batch_that_is_needed_stays_and_the_report_says_why(nodes, output, reason):
    source = model_of(nodes, output)
    packed, report = pack_and_report(source)
    assert packed == source
    assert reason in str(report)


def test_scales_that_a_batch_would_share_keep_it_fixed():
    packed, report = pack_and_report(KINDS["dynamic int8"](classic_encoder(batch=1)))
    assert "stays fixed at 1, since DynamicQuantizeLinear" in str(report)
    feeds = token_feeds(REAL[:1]) | {"token_type_ids": REAL[:1].astype(np.int64)}
    assert set(product_rows(packed, feeds)) == {LENGTHS[0]}


def test_a_wrong_rule_is_caught(monkeypatch):
    monkeypatch.setattr(rules.Site, "numbers", lambda site, axes, shift: site.op.Neg([0]))
    source = model_of("a = ReduceMean(x, one) y = Sub(x, a)")
    packed, report = pack_and_report(source)
    assert packed == source
    assert "does not give what its rows give alone" in str(report)
