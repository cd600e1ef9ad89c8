"""A process that serves for long does not grow."""

import pickle
import sys

import onnx
import pytest
from hypothesis import Phase, find, settings
from support import run_python, sequences
from support.kernel_cases import CASES
from support.node_edits import Node

import onnxseq
from onnxseq import nn
from onnxseq.runtime.backends import native

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]
# In a new process, since memory that earlier tests freed would absorb a leak.
GROWTH = """
import gc, pickle, re, sys, onnxseq
gc.set_threshold(700)  # Python's own, which programs/site raises.
model, feeds = pickle.load(open(sys.argv[1], "rb"))
resident = lambda: int(re.search(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[1])
def growth(action, count):
    gains = []
    for _ in range(10):
        before = resident()
        for _ in range(count // 10):
            action()
        gains.append(resident() - before)
    print(10 * sorted(gains)[5])  # Allocators grow as they warm up. A leak grows throughout.
"""


@pytest.fixture(autouse=True)
def _the_usual_allocator(monkeypatch):
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)


def kilobytes_gained(code, model, feeds, folder):
    (folder / "case").write_bytes(pickle.dumps((model, feeds)))
    return int(run_python(GROWTH + code, folder / "case"))


def is_small(case):
    first, *rest = case[1]
    return 0 < first.size < 100 and all(a is None or a.size < 600 for a in rest)


def every_kernel():
    """One model with a small node of each kernel."""
    merged, all_feeds = None, {}
    for _, name in sorted(native.kernels().operators):
        operator, inputs = find(
            CASES[name], is_small, settings=settings(phases=[Phase.generate], max_examples=5000)
        )
        node = Node.of(operator, inputs, operator.evaluate(*inputs), range(1, len(inputs)))
        model = onnx.compose.add_prefix(node.model(), name)
        all_feeds |= {name + port: array for port, array in node.feeds().items()}
        if merged is None:
            merged = model
        else:
            merged.graph.MergeFrom(model.graph)
            merged.opset_import.extend(
                o for o in model.opset_import if o not in merged.opset_import
            )
    return merged, all_feeds


def test_flat_over_100_000_calls(tmp_path):
    """The smallest leak, of 32 bytes a call, would come to 3 MB."""
    code = """
session = onnxseq.Session(model, "native", threads=1)
growth(lambda: session.run(None, feeds), 100_000)
"""
    assert kilobytes_gained(code, *every_kernel(), tmp_path) < 1000


def test_flat_over_1000_sessions(tmp_path):
    """Each repacks 260 kB of weights, and has a new thread with 100 kB of scratch memory."""
    batch = sequences([9, 20, 14, 3], 64)
    model = onnxseq.export(nn.VariableLength(nn.LSTM(64, 64, bidirectional=True)), (batch,))
    code = 'growth(lambda: onnxseq.Session(model, "native", threads=2)(feeds), 1000)'
    assert kilobytes_gained(code, model, batch, tmp_path) < 4000


@pytest.mark.parametrize(("int8", "most"), [(False, 2.2), (True, 1.3)])
def test_a_loaded_model_holds_no_spare_copy_of_its_weights(int8, most, tmp_path):
    layers = [layer for _ in range(16) for layer in (nn.Linear(1024, 1024), nn.Tanh())]
    example, path = sequences([2], 1024), tmp_path / "model.onnx"
    onnx.save(onnxseq.export(nn.Sequential(*layers), tuple(example), int8=int8), path)
    code = """
onnxseq.Session(feeds, "native", threads=1)
before, session = resident(), onnxseq.Session(model, "native", threads=1)
print(resident() - before)
"""
    small = onnxseq.export(nn.Linear(1024, 1), tuple(example))
    assert 1024 * kilobytes_gained(code, path, small, tmp_path) < most * path.stat().st_size
