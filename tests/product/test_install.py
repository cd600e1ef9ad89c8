"""Installs the package outside the checkout, in each way that a user might."""

import json
import os
import sys
import sysconfig

import pytest
from support import ROOT, need, run_program

pytestmark = pytest.mark.outside
PIP = (sys.executable, "-m", "pip", "--quiet", "install", "--no-deps", "--no-compile")
USE = """
import json, sys, onnxseq
sys.modules["torch"] = sys.modules["transformers"] = None  # -S skips programs/site.
from onnxseq import nn
model = onnxseq.export(nn.VariableLength(nn.GRU(1, 2)), ([[[1.0]], [[2.0], [3.0]]],), "m.onnx")
print(json.dumps([onnxseq.__file__, onnxseq.Session("m.onnx").backend]))
"""


def install_and_use(requirement, folder, **environment):
    """Returns the default backend and `onnxseq info`. Only the dependencies are borrowed."""
    target = folder / "site"
    run_program(*PIP, "--target", target, requirement, env=os.environ | environment)
    # -S skips the hook of the editable install.
    paths = os.pathsep.join([str(target), sysconfig.get_path("purelib")])
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": paths}}
    location, backend = json.loads(run_program(sys.executable, "-S", "-c", USE, **options))
    assert location.startswith(str(target))
    return backend, run_program(sys.executable, "-S", target / "bin" / "onnxseq", "info", **options)


def test_from_a_wheel(tmp_path):
    wheel = next((ROOT / "build" / "wheel").glob("*.whl"), None)
    need(wheel, "the wheel that `make test-outside` builds")
    backend, info = install_and_use(wheel, tmp_path)
    assert backend == "native"
    assert str(tmp_path) in info


def test_from_a_git_url(tmp_path):
    quickly = {"SKBUILD_CMAKE_BUILD_TYPE": "None"}  # The wheel has been through the optimiser.
    assert install_and_use(f"git+{ROOT.as_uri()}", tmp_path, **quickly)[0] == "native"


def test_without_a_compiler(tmp_path):
    backend, info = install_and_use(ROOT, tmp_path, CC="/nonexistent", CXX="/nonexistent")
    assert backend == "portable"
    assert "no working C++ compiler" in info
