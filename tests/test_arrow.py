"""`Ragged` to and from Arrow, padded arrays and jagged tensors."""

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, sequences

import onnxseq
from onnxseq import Ragged, nn

LISTS = [[[1.0, 2.0]], [], [[3.0, 4.0], [5.0, 6.0]], [[7.0, 8.0]]]
STEP = pa.list_(pa.float32(), 2)
KINDS = [pa.list_(STEP), pa.large_list(STEP), pa.list_view(STEP), pa.list_(pa.list_(pa.float32()))]
batches = st.builds(
    lambda lengths, step, dtype: Ragged(
        np.arange(sum(lengths) * int(np.prod(step))).reshape(sum(lengths), *step).astype(dtype),
        np.array(lengths, int),
    ),
    st.lists(st.integers(0, 4), max_size=5),
    st.lists(st.integers(1, 3), max_size=2),
    st.sampled_from(["float32", ">f8", "int32", "uint8", "bool"]),
)


def lists(batch):
    return [sequence.tolist() for sequence in batch]


@pytest.mark.parametrize("kind", KINDS, ids=str)
@pytest.mark.parametrize("window", [slice(0, 4), slice(2, 4), slice(1, 3)], ids=str)
def test_arrow_is_viewed_not_copied(kind, window):
    array = pa.array(LISTS, kind)
    memory = np.frombuffer(array.buffers()[-1], np.float32)
    for column in (array[window], pa.chunked_array([array[:0], array[window]])):
        batch = Ragged.from_arrow(column)
        assert lists(batch) == LISTS[window]
        assert np.shares_memory(batch.values, memory)
        assert batch.to_arrow().buffers()[-1].address == batch.values.ctypes.data


def test_run_end_encoded_columns():
    runs = pa.RunEndEncodedArray.from_arrays([2, 5], [7, 8])
    assert lists(Ragged.from_arrow(pa.ListArray.from_arrays([0, 1, 4], runs[1:]))) == [[7], [8] * 3]
    rows = pa.RunEndEncodedArray.from_arrays([2, 3], pa.array([[1, 2], [3]]))
    assert lists(Ragged.from_arrow(rows[1:])) == [[1, 2], [3]]


def test_other_arrow_columns():
    array = pa.array(LISTS, KINDS[0])
    assert (
        lists(Ragged.from_arrow(pa.chunked_array([array[2:], array[:2]]))) == LISTS[2:] + LISTS[:2]
    )
    assert Ragged.from_arrow(pa.chunked_array([], KINDS[0])).values.shape == (0, 2)
    assert lists(Ragged.from_arrow(pa.array([None, [1], [2]])[1:])) == [[1], [2]]
    assert lists(Ragged.from_arrow(pa.array([["a"], ["b", "c"]]))) == [["a"], ["b", "c"]]
    cube = np.arange(24).reshape(2, 3, 4)
    assert_close(Ragged.from_arrow(pa.FixedShapeTensorArray.from_numpy_ndarray(cube)), list(cube))


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pa.array([[1], None]), "row 1 has one"),
        (pa.array([[[1]], [], [[2], [None]]]), "row 2 has one"),
        (pa.array([[[1, 2]], [], [[3]]]), "row 2 has a list of 1 where the first has 2"),
        (pa.array([1, 2]), "expected a column of lists"),
        (pa.array([[{"a": 1}]]), "got struct"),
        (pa.table({"x": [[1]]}), "got a table"),
        ([[1]], "expected an Arrow array, got list"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arrow_that_is_no_batch(column, message):
    with pytest.raises(onnxseq.Error, match=message):
        Ragged.from_arrow(column)


@given(batches)
def test_there_and_back(batch):
    array = batch.to_arrow()
    array.validate(full=True)
    assert array.to_pylist() == lists(batch)
    padded = batch.to_padded(1, steps=5)
    assert all((row[n:] == 1).all() for row, n in zip(padded, batch.lengths, strict=True))
    for back in (
        Ragged.from_arrow(array),
        Ragged.from_padded(padded, batch.lengths),
        Ragged.from_torch(batch.to_torch()),
    ):
        assert (lists(back), back.values.shape) == (lists(batch), batch.values.shape)


def test_padding_as_pytorch_does_it():
    parts = sequences([2, 0, 3], 4)
    expected = torch.nn.utils.rnn.pad_sequence([*map(torch.from_numpy, parts)], True, -1.0)
    assert_close(Ragged.from_sequences(parts).to_padded(-1), expected.numpy(), 0)


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda: Ragged([1, 2], [2]).to_padded(steps=1), "at least 2"),
        (lambda: Ragged([1, 2], [2]).to_padded(0.5), "a fill of type int64"),
        (lambda: Ragged.from_padded([[1, 2]], [3]), "at most 2"),
        (lambda: Ragged.from_padded([[1, 2]], [-1]), "not negative"),
        (lambda: Ragged.from_padded([[1, 2]], [1, 1]), "lengths \\[batch\\]"),
        (lambda: Ragged.from_torch(torch.ones(2, 2)), "a nested tensor"),
    ],
)
def test_wrong_conversions(convert, message):
    with pytest.raises(onnxseq.Error, match=message):
        convert()


def test_jagged_tensors():
    parts = sequences([2, 0, 3], 4)
    jagged = torch.nested.nested_tensor(parts, layout=torch.jagged, requires_grad=True)
    batch = Ragged.from_torch(jagged)
    assert_close(batch, parts, 0)
    assert batch.values.ctypes.data == jagged.values().data_ptr()
    assert batch.to_torch().values().data_ptr() == batch.values.ctypes.data
    assert_close([part.numpy() for part in batch.to_torch().unbind()], parts, 0)
    rows = torch.arange(8).reshape(2, 4)
    holes = torch.nested.narrow(rows, 1, torch.tensor([1, 0]), torch.tensor([2, 1]), torch.jagged)
    assert lists(Ragged.from_torch(holes)) == [[1, 2], [4]]
    with pytest.raises(onnxseq.Error, match="jagged axis is 1"):
        Ragged.from_torch(jagged.transpose(1, 2))


def test_a_session_takes_columns_and_jagged_tensors(backend):
    parts, state = sequences([2, 0, 3], 4), np.ones((3, 1, 2), np.float32)
    layer = nn.VariableLength(nn.GRU(4, 2))
    session = onnxseq.Session(onnxseq.export(layer, (parts, state)), backend)
    table = pa.table({"x": [part.tolist() for part in parts], "state": state.tolist()})
    expected = session(parts, state)
    assert_close(session(table["x"], table["state"]), expected, 0)
    assert_close(
        session(torch.nested.nested_tensor(parts, layout=torch.jagged), state), expected, 0
    )
    assert session(table["x"][1:2], table["state"][1:2]).values.shape == (0, 2)
    with pytest.raises(onnxseq.Error, match="input x0: expected no nulls, but row 0"):
        session(pa.array([None, [[1.0] * 4]]), state[:2])
