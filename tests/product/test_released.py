"""What a release wrote still opens and gives the same results, and all that it offered is there."""

import json
import pickle
import re
import shutil

import numpy as np
import onnx
import pytest
from support import ROOT, assert_close, public_surface

import onnxseq

RELEASE = ROOT / "tests" / "released" / "0.1.0"
MODELS = sorted(path.stem for path in RELEASE.glob("*.onnx"))
SURFACE = json.loads((RELEASE / "surface.json").read_text())


def recorded(name):
    """The feeds, and the outputs that they gave."""
    with np.load(RELEASE / f"{name}.npz") as arrays:
        outputs = {key[4:]: arrays[key] for key in arrays if key.startswith("out/")}
        return {key: arrays[key] for key in arrays if not key.startswith("out/")}, outputs


@pytest.mark.parametrize("name", MODELS)
def test_a_released_model_gives_the_same_results(name, backend):
    feeds, outputs = recorded(name)
    session = onnxseq.Session(RELEASE / f"{name}.onnx", backend)
    assert_close(session.run(list(outputs), feeds), list(outputs.values()))


def test_the_released_models_have_every_domain_of_their_release():
    used = {n.domain for name in MODELS for n in onnx.load(RELEASE / f"{name}.onnx").graph.node}
    layers = "attention narrow narrow_table optimizer padding_reshape replicate rnn variable_length"
    assert used == {"", *(f"onnxseq.{layer}" for layer in layers.split())}


def test_a_released_signature_keeps_its_dict_and_its_flag():
    (feeds, outputs), session = recorded("pytorch"), onnxseq.Session(RELEASE / "pytorch.onnx")
    got = session(feeds["x"], True)
    assert list(got) == ["scores", "best"]
    assert_close(list(got.values()), list(outputs.values()))
    with pytest.raises(onnxseq.Error, match="built in at export"):
        session(feeds["x"], False)


def test_a_released_gradient_model_is_called_as_before():
    feeds, outputs = recorded("gradient")
    x = onnxseq.Ragged(feeds["x"], feeds["x_lengths"])
    got = onnxseq.Session(RELEASE / "gradient.onnx")(x, feeds["y_grad"])
    assert_close([got.outputs, got.inputs.values, got.weights["R_l0"]], list(outputs.values()))


def test_a_released_checkpoint_resumes_in_the_middle_of_an_epoch(tmp_path):
    run, taken = json.loads((RELEASE / "fit.json").read_text()), []
    checkpoint = shutil.copy(RELEASE / "tagger.checkpoint.npz", tmp_path)
    trainer = onnxseq.Trainer(
        RELEASE / "tagger.onnx", learning_rate=lambda step: taken.append(step) or 0.1
    )
    history = trainer.fit(*run["data"], checkpoint=checkpoint, **run["options"])
    assert taken == [4, 5, 6, 7, 8]
    assert history == [pytest.approx(epoch, abs=1e-5) for epoch in run["history"]]
    assert list(trainer.weights()) == list(run["weights"])
    assert_close(list(trainer.weights().values()), [np.array(w) for w in run["weights"].values()])


def test_a_released_pickle_of_a_session_opens():
    session, words, scores = pickle.loads((RELEASE / "session.pickle").read_bytes())
    assert session.backend == "portable"
    assert_close(session(words), scores)


def test_every_released_name_takes_the_same_arguments():
    def keeps(old, new):
        """Parameters may be added after the old ones, if they have defaults."""
        return old is None or re.fullmatch(re.escape(old[:-1]) + r"(, (\*|\w+=[^,]*))*\)", new)

    now = public_surface.names()
    assert [name for name in SURFACE["names"] if name not in now] == []
    assert [name for name, old in SURFACE["names"].items() if not keeps(old, now[name])] == []


def test_every_released_command_takes_the_same_flags():
    now = public_surface.flags()
    for command, flags in SURFACE["flags"].items():
        assert set(flags) <= set(now[command]), command
