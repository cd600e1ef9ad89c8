"""`import onnxseq` loads each part on first use, so that the command line can answer Ctrl-C."""

import subprocess
import sys

import pytest
from support import ROOT, run_python

import onnxseq

# The module that is loading hides the interrupt, as compiled ones do.
INTERRUPTED = """
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Interrupting:
    def find_spec(self, name, *_):
        try:
            if name in ("numpy", "onnx", "onnxruntime"):
                signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError(name)
sys.meta_path.insert(0, Interrupting())
sys.argv[1:] = ["info"]
"""


@pytest.mark.parametrize(
    "start",
    ["from onnxseq.cli import main; main()", "runpy.run_module('onnxseq', run_name='__main__')"],
    ids=["script", "module"],
)
def test_ctrl_c_during_start_up(start):
    done = subprocess.run([sys.executable, "-c", INTERRUPTED + start], capture_output=True)
    assert (done.returncode, done.stderr) == (130, b"")


def test_every_public_name_loads():
    assert {*onnxseq.__all__, "__version__"} <= set(dir(onnxseq))
    for name in onnxseq.__all__:
        assert getattr(onnxseq, name).__name__.rpartition(".")[2] == name
    assert not hasattr(onnxseq, "absent")


def test_a_pickle_finds_the_built_in_operators():
    """It names a private module, and so goes through no public name."""
    code = "from onnxseq.runtime.runner import reopen; import sys; reopen(sys.argv[1], 'reference')"
    code += "; assert 'onnxseq.ops.rnn' in sys.modules"
    run_python(code, ROOT / "models" / "tagger.onnx")
