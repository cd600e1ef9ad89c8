"""Reading and writing model files: external data, sizes, and ONNX's second spellings."""

import pickle
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from support import ROOT, assert_close, numbers, parse, sequences

import onnxseq
from onnxseq import nn

RNG = np.random.default_rng(0)
X, LENGTHS = numbers(RNG, (4, 3, 2)), np.int32([4, 1, 2])
W, R = numbers(RNG, (1, 6, 2)), numbers(RNG, (1, 6, 2))
TARGET = np.zeros((4, 1, 3, 2), "f")


def recurrent(opset=21):
    text = """g (float[T, B, 2] x, int32[B] lengths) => (float[T, 1, B, 2] y) {
        y = GRU<hidden_size = 2>(x, W, R, , lengths) }"""
    return parse(text, opset, W=W, R=R)


def stock(model, **feeds):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)


def with_external_data(model, path, location="m.onnx.data"):
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)
    return path


def pointing_at(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def assert_every_verb_takes(source, plain, folder):
    """`source` is another form of `plain`."""
    (y,) = stock(plain, x=X, lengths=LENGTHS)
    packed = onnxseq.pack(source, folder / "packed.onnx")
    assert "onnxseq.rnn" in {node.domain for node in packed.graph.node}
    assert_close(onnxseq.Session(folder / "packed.onnx")(X, LENGTHS), y)
    assert onnxseq.validate(source, (X, LENGTHS)).ok
    got, expected = (onnxseq.Session(onnxseq.grad(m))(X, LENGTHS, y) for m in (source, plain))
    assert_close([got.weights[name] for name in "WR"], [expected.weights[name] for name in "WR"])
    trainer = onnxseq.Trainer(source, "squared_error")
    assert trainer.step(X, LENGTHS, TARGET) == pytest.approx(np.mean(y**2), rel=1e-5)
    trainer.export(folder / "trained.onnx")


@pytest.fixture(params=["blobs", "shared/ab"])
def cached(request, tmp_path):
    """As the Hugging Face cache has it: large files may be in a store that models share."""
    snapshot = with_external_data(recurrent(), tmp_path / "snapshot" / "m.onnx").parent
    for name, folder in ("m.onnx", "blobs"), ("m.onnx.data", request.param):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (snapshot / name).rename(tmp_path / folder / f"hash{len(name)}")
        (snapshot / name).symlink_to(f"../{folder}/hash{len(name)}")
    return snapshot / "m.onnx"


def test_every_verb_follows_links_to_external_data(cached, tmp_path):
    assert_every_verb_takes(cached, recurrent(), tmp_path)


def test_a_session_follows_links_to_external_data_and_pickles(cached, backend):
    session, (y,) = onnxseq.Session(cached, backend), stock(recurrent(), x=X, lengths=LENGTHS)
    assert_close(session(X, LENGTHS), y)
    stored = pickle.dumps(session)
    shutil.rmtree(cached.parent)
    assert_close(pickle.loads(stored)(X, LENGTHS), y)


@pytest.mark.parametrize("location", ["../w", "inner/../../w", "{folder}/w"])
def test_a_location_outside_the_folder_is_refused(location, tmp_path, backend):
    path = with_external_data(recurrent(), tmp_path / "model" / "m.onnx")
    shutil.copy(f"{path}.data", tmp_path / "w")
    pointing_at(path, location=location.format(folder=tmp_path))
    for verb in (onnxseq.pack, onnxseq.grad, lambda path: onnxseq.Session(path, backend)):
        with pytest.raises(onnxseq.Error, match=r"W is in .*, outside the model's folder"):
            verb(path)


@pytest.mark.parametrize(
    "entry", [{"offset": "-1"}, {"offset": "x"}, {"length": "999"}, {"location": ""}], ids=str
)
def test_damaged_references_to_external_data(entry, tmp_path):
    pointing_at(path := with_external_data(recurrent(), tmp_path / "m.onnx"), **entry)
    with pytest.raises(onnxseq.Error, match="cannot read the external data of"):
        onnxseq.grad(path)


WRITERS = {
    "export": lambda source, path: onnxseq.export(source, path=path),
    "inline": lambda source, path: onnxseq.export(source, path=path, inline=True),
    "int8": lambda source, path: onnxseq.export(source, path=path, int8=True),
    "wrapped": lambda source, path: onnxseq.export(nn.VariableLength(source), ([X[0]],), path),
    "pack": onnxseq.pack,
    "grad": lambda source, path: onnxseq.grad(source, path=path),
    "trained": lambda source, path: onnxseq.Trainer(source).export(path),
    "checkpoint": lambda source, path: onnxseq.Trainer(source).save_checkpoint(path),
}


@pytest.mark.parametrize("verb", WRITERS)
def test_no_verb_overwrites_its_sources_weights(verb, tmp_path):
    model = parse("g (float[T, B, 2] x) => (float[T, B, 2] y) { y = Mul(x, w) }", w=W[0, 0])
    source, data = with_external_data(model, tmp_path / "m.onnx"), tmp_path / "m.onnx.data"
    (tmp_path / "link").symlink_to(data)
    for path in (data, tmp_path / "link"):
        with pytest.raises(onnxseq.Error, match="holds the weights of"):
            WRITERS[verb](source, path)
    assert data.read_bytes() == W[0, 0].tobytes()


def test_a_checkpoint_or_a_conversion_does_not_replace_its_source(tmp_path):
    model = shutil.copy(ROOT / "models" / "tagger.onnx", tmp_path)
    with pytest.raises(onnxseq.Error, match="holds the weights of"):
        onnxseq.Trainer(model).save_checkpoint(model)
    saved = shutil.copy(ROOT / "models" / "sentiment.t7", tmp_path)
    with pytest.raises(onnxseq.Error, match="holds the weights of"):
        onnxseq.export(saved, ([[1, 2]],), saved)


@pytest.mark.parametrize("verb", [onnxseq.Session, onnxseq.pack, onnxseq.export, onnxseq.Trainer])
def test_a_file_past_2_gib_is_refused_unread(verb, tmp_path):
    with (tmp_path / "junk").open("wb") as file:
        file.truncate(3 * 2**30)
    with pytest.raises(onnxseq.Error, match=r"not an ONNX model.*2 GiB"):
        verb(tmp_path / "junk")


def test_external_data_past_2_gib_is_refused_unread(tmp_path):
    pointing_at(path := with_external_data(recurrent(), tmp_path / "m.onnx"), length=str(2**31))
    with (tmp_path / "m.onnx.data").open("ab") as file:
        file.truncate(2**31)
    with pytest.raises(onnxseq.Error, match="2 GiB"):
        onnxseq.grad(path)


def test_layers_past_2_gib_are_refused_uncopied():
    layer = nn.Embedding(1, 2**10)
    layer._weights["weight"] = np.broadcast_to(np.float32(0), (2**19, 2**10))
    with pytest.raises(onnxseq.Error, match="2 GiB"):
        onnxseq.export(layer, ([0],))


@pytest.mark.parametrize(("opset", "domain"), [(14, ""), (23, ""), (23, "ai.onnx")])
def test_the_standard_domain_by_its_other_name(opset, domain, tmp_path):
    model = recurrent(opset)
    model.opset_import[0].domain, model.graph.node[0].domain = "ai.onnx", domain
    assert_every_verb_takes(model, recurrent(opset), tmp_path)
    assert model.opset_import[0].domain == "ai.onnx"
    assert onnxseq.pack(model) == onnxseq.pack(recurrent(opset))


def test_a_wrapped_graph_by_the_other_name(backend):
    model = parse("g (float[T, R, 2] x) => (float[T, R, 2] y) { y = ai.onnx.Neg(x) }", 23)
    model.opset_import[0].domain, batch = "ai.onnx", sequences([2, 1], 2)
    session = onnxseq.Session(onnxseq.export(nn.VariableLength(model), (batch,)), backend)
    assert_close(session(batch), [-x for x in batch])


def sparse(name, array, coordinates):
    indices = np.argwhere(array) if coordinates else np.flatnonzero(array)
    values = numpy_helper.from_array(array[array != 0], name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(indices), array.shape)


def test_sparse_initializers(tmp_path):
    plain, model = recurrent(), recurrent()
    del plain.graph.initializer[:], model.graph.initializer[:]
    for name, array in ("W", W * (W > 0)), ("R", R * (R > 0)):
        plain.graph.initializer.append(numpy_helper.from_array(array, name))
        model.graph.sparse_initializer.append(sparse(name, array, coordinates=name == "R"))
    assert_every_verb_takes(model, plain, tmp_path)
    model.graph.sparse_initializer[0].dims[0] = 2**40
    with pytest.raises(onnxseq.Error, match=r"sparse tensors exceeds the 2 GiB"):
        onnxseq.pack(model)
    model.graph.sparse_initializer[0].dims[:] = [1]
    with pytest.raises(onnxseq.Error, match="cannot read the sparse tensor 'W'"):
        onnxseq.pack(model)


def test_a_sparse_constant(backend):
    model, c = parse("g (float[3] x) => (float[3] y) { y = Mul(x, c) }"), np.float32([0, 2, 0])
    constant = helper.make_node("Constant", [], ["c"], sparse_value=sparse("", c, False))
    model.graph.node.insert(0, constant)
    assert_close(onnxseq.Session(onnxseq.grad(model, "x"), backend)(c, c).inputs, c * c)
