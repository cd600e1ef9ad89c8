"""Each backend runs its own kernels, and lives beside the others."""

import json
import os
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support import BACKENDS, ROOT, assert_close, parse, run_python, sequences

import onnxseq
from onnxseq import nn
from onnxseq.ops.rnn import LSTM
from onnxseq.runtime import runner
from onnxseq.runtime.backends import extensions
from onnxseq.runtime.backends.options import new_options

BATCH = sequences([3, 1, 4], 2)


@pytest.fixture
def model():
    return onnxseq.export(nn.VariableLength(nn.LSTM(2, 3)), (BATCH,))


def test_a_broken_body_shows_only_on_portable(model):
    expected = onnxseq.Session(model, "reference")(BATCH).values
    (body,) = model.functions
    body.node.append(onnx.helper.make_node("Neg", [body.output[0]], ["negated"]))
    body.output[0] = "negated"
    for backend in BACKENDS:
        sign = -1 if backend == "portable" else 1
        assert_close(onnxseq.Session(model, backend)(BATCH).values, sign * expected)


def test_a_broken_definition_shows_only_on_reference_and_extensions(model, monkeypatch):
    expected, right = onnxseq.Session(model, "portable")(BATCH).values, LSTM.reference
    monkeypatch.setattr(LSTM, "reference", lambda *args: -right(*args)[0])
    for backend in BACKENDS:
        sign = -1 if backend in ("reference", "extensions") else 1
        assert_close(onnxseq.Session(model, backend)(BATCH).values, sign * expected)


@pytest.mark.parametrize(
    ("backend", "kernels"),
    [
        ("native", {"LSTM", "Identity"}),
        ("extensions", {"Put_float32", "Put_int64", "Apply", "Get_float32"}),
        ("portable", {"If", "TopK", "LSTM"}),
    ],
)
def test_onnxruntimes_profile_names_the_kernels(model, backend, kernels, monkeypatch, tmp_path):
    def profiling(threads):
        options = new_options(threads)
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        return options

    for module in (runner, extensions):
        monkeypatch.setattr(module, "new_options", profiling)
    served = onnxseq.Session(model, backend)
    served(BATCH)
    inner = getattr(served._runner.engine, "_session", served._runner.engine)
    events = json.loads(Path(inner.end_profiling()).read_text())
    ran = {event["args"]["op_name"] for event in events if event["name"].endswith("kernel_time")}
    assert ran == kernels if backend == "native" else ran > kernels
    assert ("LSTM" in ran) == (backend != "extensions")


def test_the_reference_does_not_use_onnxruntime(model, monkeypatch):
    monkeypatch.setattr(onnxruntime, "InferenceSession", None)
    assert onnxseq.Session(model, "reference")(BATCH).values.shape == (8, 3)


def test_auto_is_native(model):
    assert onnxseq.Session(model).backend == "native"


def test_register_serves_a_users_own_session(model):
    feeds = {"x": np.concatenate(BATCH), "x_lengths": np.array([3, 1, 4])}
    expected = onnxseq.Session(model, "reference").run(None, feeds)
    del model.functions[:]  # Only a kernel can run it now.
    options = onnxseq.register(onnxruntime.SessionOptions())
    assert_close(
        onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds), expected
    )


def test_a_tokenizer_shares_the_session(backend):
    layer = nn.VariableLength(nn.Sequential(nn.Embedding(7, 4), nn.GRU(4, 3)), last_only=True)
    network = onnxseq.export(layer, ([[1, 2]],))
    tokenizer = parse(
        """g (string[1] text) => (int64[N] ids, int64[1] count) {
            ids, kinds, mask = ai.onnx.contrib.BertTokenizer(text)
            count = Shape(ids) }""",
        imports=', "ai.onnx.contrib": 1',
    )
    vocabulary = "\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "hello", "world"])
    tokenizer.graph.node[0].attribute.append(onnx.helper.make_attribute("vocab_file", vocabulary))
    model = onnx.compose.merge_models(tokenizer, network, [("ids", "x"), ("count", "x_lengths")])
    assert_close(onnxseq.Session(model, backend)(["Hello world"]), layer([[2, 5, 6, 3]]))


def test_backends_come_in_any_order_after_the_users_own_extensions_session():
    run_python("""
import numpy as np, onnx, onnxruntime, onnxruntime_extensions, onnxseq
options = onnxruntime.SessionOptions()
options.register_custom_ops_library(onnxruntime_extensions.get_library_path())
text = '''<ir_version: 10, opset_import: ["": 21, "ai.onnx.contrib": 1]>
    g (string[N] x) => (string[N] y) { y = ai.onnx.contrib.StringUpper(x) }'''
theirs = onnxruntime.InferenceSession(onnx.parser.parse_model(text).SerializeToString(), options)
x = np.arange(3)
model = onnxseq.export(onnxseq.nn.Narrow(0, 1), (x,))
first = onnxseq.Session(model, "extensions")

@onnxseq.operator("tests.late")
class Late:
    def reference(self, x): return -x
    def lower(self, op, x): return op.Neg(x)

assert onnxseq.validate(onnxseq.export(Late(), (x,))).ok
assert first(x) == [1] and theirs.run(None, {"x": np.array(["a"])})[0] == ["A"]
""")


@pytest.mark.parametrize("chosen", [{}, {"PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION": "upb"}])
def test_the_extensions_backend_leaves_the_environment_as_it_was(chosen):
    code = """
import os, sys, onnxseq
sys.modules["torch"] = sys.modules["transformers"] = None
before = dict(os.environ)
onnxseq.Session(sys.argv[1], "extensions")
print(*{name for name, _ in before.items() ^ os.environ.items()}, end="")
"""
    others = {name: value for name, value in os.environ.items() if "PROTOCOL_BUFFERS" not in name}
    assert run_python(code, ROOT / "models" / "tagger.onnx", env=others | chosen) == ""


def test_importing_pulls_in_nothing_optional():
    code = "import sys; from onnxseq import *; print(*sys.modules)"
    heavy = {"torch", "onnxruntime_extensions", "onnxscript", "pyarrow", "ray"}
    assert not heavy & set(run_python(code).split())


def test_a_runtime_that_ignores_overloads_fails_with_a_message():
    """As onnxruntime before 1.27 does: every call gets the last function of its name."""
    layers = nn.Sequential(nn.Narrow(1, 1, 4), nn.Narrow(1, 2, 1))
    model = onnxseq.export(layers, (np.ones((2, 6), np.float32),))
    del model.functions[:-1]
    for entry in (*model.functions, *model.graph.node):
        entry.overload = ""
    with pytest.raises(onnxseq.Error, match=r"needs onnxruntime 1\.27 or later"):
        onnxseq.Session(model, "portable")
