"""What goes into a Session, and what comes out."""

import gc
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_close, parse, run_python, sequences

import onnxseq
from onnxseq import Ragged, nn

BATCH = sequences([3, 0, 2], 4)


def test_ragged_is_like_a_list():
    batch = Ragged(np.arange(6), [1, 0, 3, 2])
    lists = [[0], [], [1, 2, 3], [4, 5]]
    assert [s.tolist() for s in batch] == lists
    assert (len(batch), batch[-1].tolist(), batch[np.int64(2)].tolist()) == (4, [4, 5], [1, 2, 3])
    for window in (slice(1, 3), slice(None, None, -2), slice(9, None)):
        assert [s.tolist() for s in batch[window]] == lists[window]
    assert np.shares_memory(batch[2], batch.values)
    assert repr(batch) == "Ragged(int64[6], lengths=[1, 0, 3, 2])"
    with pytest.raises(IndexError):
        batch[4]


def test_every_spelling_of_a_batch(backend):
    session = onnxseq.Session(onnxseq.export(nn.VariableLength(nn.GRU(4, 2)), (BATCH,)), backend)
    expected = session(BATCH)
    assert isinstance(expected, Ragged)
    assert expected.lengths.tolist() == [3, 0, 2]
    values = np.concatenate(BATCH)
    for batch in (
        tuple(BATCH),
        [s.tolist() for s in BATCH],
        [s.astype(np.float64) for s in BATCH],
        [s.astype(">f4") for s in BATCH],
        [np.asfortranarray(s) for s in BATCH],
        np.array(BATCH, object),
        Ragged(values.repeat(2, axis=1)[:, ::2], np.array([3, 0, 2], np.uint8)),
        Ragged(values.tolist(), [3, 0, 2]),
    ):
        assert_close(session(batch), expected, 0)
    assert_close(session(x=BATCH), expected, 0)
    assert_close(session([BATCH[0][::-1].copy()[::-1]]), expected[:1])
    assert_close(session(np.stack([BATCH[0]] * 2)), [expected[0]] * 2)
    assert session([]).values.shape == (0, 2)
    assert session([[], []]).lengths.tolist() == [0, 0]


def test_ids_of_any_integer_type(backend):
    layer = nn.VariableLength(nn.Embedding(9, 2))
    session = onnxseq.Session(onnxseq.export(layer, ([[1, 2], []],)), backend)
    rows = layer.weights()["weight"]
    for ids in ([[], [8, 0]], [[], [8.0, 0.0]], [np.zeros(0), np.array([8, 0], np.uint8)]):
        assert_close(session(ids), [rows[:0], rows[[8, 0]]], 0)


def test_tables_keep_their_nesting_in_a_file(tmp_path, backend):
    a, b = np.ones(2, np.float32), np.arange(3)
    layer = nn.Parallel(nn.Tanh(), nn.Branch(nn.Select(1), nn.Identity()))
    model = onnxseq.export(layer, ((a, (BATCH, b)),), tmp_path / "m.onnx")
    assert [i.name for i in model.graph.input] == ["x0", "x1_0", "x1_0_lengths", "x1_1"]
    got = onnxseq.Session(tmp_path / "m.onnx", backend)((a, (BATCH, b)))
    assert_close(got, (np.tanh(a), (b, (BATCH, b))))


def test_a_model_without_its_metadata_still_takes_ragged_batches():
    model = onnxseq.export(nn.VariableLength(nn.GRU(4, 2)), (BATCH,))
    expected = onnxseq.Session(model)(BATCH)
    del model.metadata_props[:]
    assert_close(onnxseq.Session(model)(BATCH), expected, 0)


def test_other_peoples_lengths_are_just_an_input(backend):
    model = parse("""g (float[B, T] x, int64[B] x_lengths) => (float[B, T] y, int64[B] n) {
        y = Neg(x) n = Neg(x_lengths) }""")
    assert_close(
        onnxseq.Session(model, backend)([[1, 2]], [1]), (-np.array([[1.0, 2]]), np.array([-1]))
    )


def test_external_data(tmp_path, backend):
    layer = nn.VariableLength(nn.LSTM(4, 30))
    onnx.save(
        onnxseq.export(layer, (BATCH,)),
        tmp_path / "m.onnx",
        save_as_external_data=True,
        location="w",
    )
    assert_close(onnxseq.Session(tmp_path / "m.onnx", backend)(BATCH), layer(BATCH))
    (tmp_path / "w").unlink()
    with pytest.raises(onnxseq.Error):
        onnxseq.Session(tmp_path / "m.onnx", backend)


def test_registering_twice_is_harmless():
    layer = nn.VariableLength(nn.GRU(4, 2))
    options = onnxseq.register(onnxseq.register(onnxruntime.SessionOptions()))
    session = onnxruntime.InferenceSession(
        onnxseq.export(layer, (BATCH,)).SerializeToString(), options
    )
    (y,) = session.run(["y"], {"x": np.concatenate(BATCH), "x_lengths": np.array([3, 0, 2])})
    assert_close(y, layer(BATCH).values)


def test_threads_share_a_session(backend):
    session = onnxseq.Session(onnxseq.export(nn.VariableLength(nn.GRU(4, 2)), (BATCH,)), backend)
    batches = [sequences([n, 3, 1], 4, seed=n) for n in range(24)]
    with ThreadPoolExecutor(6) as pool:
        assert_close(list(pool.map(session, batches)), [session(batch) for batch in batches], 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "gpu"}, "expected a backend"),
        ({"threads": 0}, "threads"),
        ({"providers": ["X"]}, "no provider X"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(onnxseq.Error, match=message):
        onnxseq.Session(onnxseq.export(nn.Tanh(), (BATCH[0],)), **options)


def test_a_bare_empty_batch_fits_a_window_on_its_features(backend):
    model = onnxseq.export(nn.VariableLength(nn.Narrow(1, 1, 2)), (BATCH,))
    assert onnxseq.Session(model, backend)([]).values.shape == (0, 2)


def test_a_pickle_holds_the_model_as_it_was_loaded(backend):
    layer = nn.VariableLength(nn.GRU(4, 2))
    model = onnxseq.export(layer, (BATCH,))
    session = onnxseq.Session(model, backend)
    model.Clear()
    twice = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(session))))
    assert twice.backend == backend
    assert_close(twice(BATCH), layer(BATCH))


def test_a_pickle_works_in_a_process_without_the_files(tmp_path):
    layer, folder = nn.VariableLength(nn.LSTM(4, 30)), tmp_path / "model"
    folder.mkdir()
    model = onnxseq.export(layer, (BATCH,))
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="w")
    providers = [("CPUExecutionProvider", {})]
    session = onnxseq.Session(folder / "m.onnx", threads=3, providers=providers)
    (tmp_path / "job").write_bytes(pickle.dumps((session, Ragged.from_sequences(BATCH))))
    os.utime(folder / "w", (1, 1))  # Windows lets nobody write a file that is mapped.
    with pytest.raises(onnxseq.Error, match="w has changed since it loaded"):
        pickle.dumps(session)
    del session
    gc.collect()
    shutil.rmtree(folder)
    code = """
import pickle, sys
session, batch = pickle.load(open("job", "rb"))
pickle.dump(session(batch), open("result", "wb"))
engine = session._runner.engine
print(engine.get_session_options().intra_op_num_threads, session._runner.options[2])
print(sorted({"pyarrow", "ray", "tokenizers", "torch"} & set(sys.modules)))
"""
    assert run_python(code, cwd=tmp_path).splitlines() == [f"3 {providers}", "[]"]
    assert_close(pickle.loads((tmp_path / "result").read_bytes()), layer(BATCH))
