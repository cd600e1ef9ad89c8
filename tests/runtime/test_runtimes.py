"""One exported file, in programs that know nothing of our Python package."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from support import ROOT, assert_close, need, parse, run_program, run_python
from support.replay import runtime_in

import onnxseq
from onnxseq import nn
from onnxseq.graph.emit import inline_bodies

pytestmark = pytest.mark.outside
PROGRAMS = ROOT / "tests" / "programs"
BATCHES = [[3, 0, 11, 1, 2, 4], [4, 4], [5]]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """Two LSTMs and two Narrows of different attributes, so that overloads matter."""
    steps = nn.Sequential(
        nn.LSTM(6, 5, bidirectional=True, seed=1),
        nn.Narrow(1, 1, -2),
        nn.GRU(8, 6, seed=2),
        nn.RNN(6, 3, nonlinearity="relu", bidirectional=True, seed=5),
        nn.Conv1d(6, 6, 3, padding=1, seed=3),
        nn.LSTM(6, 7, proj_size=4, reverse=True, seed=4),
        nn.Branch(nn.Mean(), nn.Max(), nn.Last()),
        nn.Join(),
    )
    own_graph = parse("g (float[T, R, 6] x) => (float[T, R, 6] y) { y = Tanh(x) }")
    net = nn.Sequential(
        nn.Embedding(7, 6, seed=0),
        nn.VariableLength(own_graph),
        nn.VariableLength(steps),
        nn.Narrow(1, 2, -1),
        nn.Replicate(2),
        nn.PaddingReshape(),
    )
    path = tmp_path_factory.mktemp("runtimes") / "model.onnx"
    onnxseq.export(net, ([[1, 2], [3]],), path)
    return path


def assert_right(exported, run):
    reference = onnxseq.Session(exported, "reference")
    for lengths in BATCHES:
        batch = onnxseq.Ragged(np.arange(sum(lengths)) % 7, lengths)
        printed = run(lengths, json.dumps([ids.tolist() for ids in batch]))
        assert_close(np.array(printed.split(), np.float32), reference(batch).ravel())


def header_folder():
    folder = ROOT / "build" / "onnxruntime" / "include" / "onnxruntime" / "core" / "session"
    need(folder.exists(), "onnxruntime's header, which `make test-outside` fetches")
    return folder


FEEDS = """
import json, sys, numpy as np
sys.modules["onnxseq"] = None
batch = json.loads(sys.argv[2])
feeds = {"x": np.array(sum(batch, []), np.int64), "x_lengths": np.array([len(s) for s in batch])}
"""


def test_python_without_onnxseq(exported):
    code = FEEDS + "import onnxruntime\n"
    code += "print(*onnxruntime.InferenceSession(sys.argv[1]).run(None, feeds)[0].ravel())"
    assert_right(exported, lambda _, batch: run_python(code, exported, batch))


def test_openvino_once_inlined(exported):
    need(find_spec("openvino"), "the openvino package")
    inlined = exported.with_name("inlined.onnx")
    onnx.save(inline_bodies(onnx.load(exported)), inlined)
    code = FEEDS + "sys.modules['openvino_telemetry'] = None\nimport openvino\n"
    code += (
        "model = openvino.compile_model(sys.argv[1], 'CPU', {'INFERENCE_PRECISION_HINT': 'f32'})\n"
    )
    code += "print(*model(feeds)[0].ravel())"
    assert_right(exported, lambda _, batch: run_python(code, inlined, batch))


def test_onnxruntime_web(exported):
    need(shutil.which("node") and (PROGRAMS / "node_modules").exists(), "Node and onnxruntime-web")
    node = ("node", "--liftoff-only", PROGRAMS / "serve.mjs")  # Optimising the wasm takes seconds.
    assert_right(exported, lambda _, batch: run_program(*node, exported, batch))


def test_c_program_on_the_native_library(exported, tmp_path):
    library = runtime_in(Path(onnxruntime.__file__).parent)
    (tmp_path / "libonnxruntime.so.1").symlink_to(library)
    program, flags = tmp_path / "serve", ["-Wall", "-Wextra", "-Werror", f"-Wl,-rpath,{tmp_path}"]
    run_program(
        "cc", PROGRAMS / "serve.c", library, "-isystem", header_folder(), *flags, "-o", program
    )
    # Without the recurrences' bodies, only our kernels can run them.
    model, bare = onnx.load(exported), tmp_path / "bare.onnx"
    kept = [function for function in model.functions if function.domain != "onnxseq.rnn"]
    model.ClearField("functions")
    model.functions.extend(kept)
    onnx.save(model, bare)
    for path in (exported, bare):
        command = (program, onnxseq.library_path(), path)
        assert_right(exported, lambda lengths, _, command=command: run_program(*command, *lengths))


def test_our_declarations_match_onnxruntimes_header():
    includes = ("-isystem", header_folder(), "-I", ROOT / "native")
    run_program("c++", "-std=c++17", "-fsyntax-only", *includes, PROGRAMS / "check_abi.cpp")
