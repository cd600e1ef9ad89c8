"""Each operator by itself, on every backend."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import BACKENDS, DTYPES, assert_close, node_model, numbers, run_node
from support.operator_examples import COMPUTING, DECODING, FIXED_TYPES, MOVING

import onnxseq
from onnxseq.ops.narrow import Narrow
from onnxseq.ops.narrow_table import NarrowTable
from onnxseq.ops.padding_reshape import PaddingReshape
from onnxseq.ops.replicate import Replicate
from onnxseq.ops.variable_length import FromFinal, FromSamples, Plan, Pool, ToFinal, ToSamples

lengths_lists = st.lists(st.integers(0, 20), max_size=12)


def check_example(operator, inputs, outputs, dtype):
    arrays = [np.array(inputs[name]).astype(FIXED_TYPES.get(name, dtype)) for name in inputs]
    model, feeds = node_model(operator, *arrays)
    onnx.checker.check_model(model, full_check=True)
    for backend in BACKENDS:
        results = onnxseq.Session(model, backend).run(None, feeds)
        assert results[0].dtype == arrays[0].dtype
        expected = [np.array(o).astype(r.dtype) for o, r in zip(outputs, results, strict=True)]
        assert_close(results, expected, tolerance=0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("example", MOVING, ids=lambda example: repr(example[0]))
def test_moves_data_of_any_type(example, dtype):
    check_example(*example, dtype)


@pytest.mark.parametrize("example", COMPUTING, ids=lambda example: repr(example[0]))
def test_computes(example):
    check_example(*example, "float32")


@pytest.mark.parametrize("example", DECODING, ids=lambda example: repr(example[0]))
def test_decodes(example):
    operator, inputs, outputs = example
    arrays = [a.astype("f") if a.dtype == float else a for a in map(np.array, inputs.values())]
    model, feeds = node_model(operator, *arrays)
    onnx.checker.check_model(model, full_check=True)
    for backend in BACKENDS:
        assert [y.tolist() for y in onnxseq.Session(model, backend).run(None, feeds)] == outputs


@pytest.mark.parametrize(
    "example",
    [
        e
        for e in MOVING + COMPUTING
        if "lengths" in e[1] and not isinstance(e[0], Narrow | NarrowTable)
    ],
    ids=lambda example: repr(example[0]),
)
def test_empty_batches_and_sequences_are_right_input(example):
    operator, inputs, _ = example
    arrays = {k: np.array(v).astype(FIXED_TYPES.get(k, "float32")) for k, v in inputs.items()}
    model, _ = node_model(operator, *arrays.values())
    sessions = [onnxseq.Session(model, backend) for backend in BACKENDS]
    for batch in (0, 2):
        feeds = arrays | {k: np.full(batch, -(k == "rows")) for k in FIXED_TYPES if k in arrays}
        if "x" in arrays:
            leading = {"ToSamples": (0, 0), "ToFinal": (0, 0), "FromPadded": (batch, 0)}
            rows = batch if isinstance(operator, Replicate | FromFinal) else 0
            shape = leading.get(type(operator).__name__, (rows, *arrays["x"].shape[1:]))
            feeds["x"] = np.ones(shape, np.float32)
        expected, *others = (session.run(None, feeds) for session in sessions)
        for results in others:
            assert_close(results, expected, tolerance=0)


@given(
    start=st.integers(-5, 5),
    length=st.integers(-5, 5),
    sizes=st.lists(st.integers(0, 7), max_size=4),
)
def test_windows_are_python_slices_or_errors(start, length, sizes):
    def window(items):
        first = start + len(items) * (start < 0)
        end = first + length if length >= 0 else len(items) + length + 1
        return items[first:end] if 0 <= first <= end <= len(items) else None

    x, lengths = np.arange(sum(sizes)), np.array(sizes, np.int64)
    batch = list(onnxseq.Ragged(x, lengths))
    each = [window(sequence) for sequence in batch]
    cases = [
        (lambda: Narrow(0, start, length), (x,), window(x)),
        (
            lambda: Narrow(0, start, length),
            (x, lengths),
            None if any(w is None for w in each) else each,
        ),
        (lambda: NarrowTable(start, length), (x, lengths), window(batch)),
    ]
    if window(list(range(99))) is None:
        with pytest.raises(onnxseq.Error, match="a window that ends after its start"):
            Narrow(0, start, length)
        return
    for make, inputs, expected in cases:
        for backend in ("reference", "portable"):
            if expected is None:
                with pytest.raises(onnxseq.Error, match=r"Narrow.*runs past the end"):
                    run_node(make(), *inputs, backend=backend)
            else:
                results = run_node(make(), *inputs, backend=backend)
                assert_close(onnxseq.Ragged(*results) if results[1:] else results[0], expected)


@pytest.mark.parametrize("gap", [0, 1, 3])
def test_plans_agree_and_keep_their_gaps(gap):
    model, _ = node_model(Plan(gap), np.ones(1, np.int64))
    sessions = [onnxseq.Session(model, backend) for backend in BACKENDS]

    @given(lengths_lists | st.lists(st.integers(1, 4), min_size=30, max_size=80))
    def check(sizes):
        lengths = np.array(sizes, np.int64)
        (rows, offsets), *others = (s.run(None, {"lengths": lengths}) for s in sessions)
        for other in others:
            assert_close(other, (rows, offsets))
        taken = [
            (r, o + t)
            for r, o, n in zip(rows, offsets, sizes, strict=True)
            if n
            for t in range(n + gap)
        ]
        assert len(set(taken)) == len(taken)
        assert (offsets + lengths <= max(sizes, default=0)).all()

    check()


@given(lengths_lists)
def test_packing_and_unpacking_are_inverses(sizes):
    lengths = np.array(sizes, np.int64)
    x = numbers(np.random.default_rng(0), (lengths.sum(), 2, 3))
    plan = (lengths, *Plan().reference(lengths))
    packed, mask = run_node(FromSamples(), x, *plan, backend="portable")
    assert (~mask).sum() == len(x)
    assert not packed[mask].any()
    assert_close(run_node(ToSamples(), packed, *plan, backend="portable"), [x], 0)
    (finals,) = run_node(ToFinal(), packed, *plan, backend="portable")
    assert_close(finals, Pool("last").reference(x, lengths), 0)
    (spread,) = run_node(FromFinal(), finals, *plan, backend="portable")
    assert_close(spread, FromFinal().reference(finals, *plan), 0)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_pooling_long_sequences(mode, dtype, rng):
    lengths = np.array([17, 0, 8, 1, 5000, 9])
    x = numbers(rng, (lengths.sum(), 2, 3), dtype) - 5
    expected = [
        getattr(s.astype(float), mode)(0) if len(s) else 0 * x[0]
        for s in onnxseq.Ragged(x, lengths)
    ]
    assert_close(run_node(Pool(mode), x, lengths, backend="portable"), [np.array(expected)])


def test_references_do_not_copy(rng):
    x = numbers(rng, (3, 4))
    copies = Replicate(1000, 1).reference(x)
    assert copies.strides[1] == 0
    for result in (copies, PaddingReshape().reference(x), Narrow(1, 1, 2).reference(x)):
        assert np.shares_memory(result, x)


def test_a_plan_that_does_not_fit_is_refused(backend):
    x, lengths = np.zeros(3, np.float32), np.array([2, 1])
    for rows, offsets in ([0, 1], [1, 0]), ([0, -1], [0, 0]), ([0, 1], [0, -1]), ([0], [0]):
        with pytest.raises(onnxseq.Error, match=r"FromSamples.*a plan that fits"):
            run_node(FromSamples(), x, lengths, rows, offsets, backend=backend)
