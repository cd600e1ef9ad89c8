import functools
import gc
import os
import sys
from contextlib import suppress

# The suite runs one process per core, so more threads would only get in each other's way.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Tests contact nobody.

import numpy as np
import onnxruntime
import pytest
from hypothesis import HealthCheck, settings
from support import BACKENDS

from onnxseq import nn

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


def _without_spinning(options, create=onnxruntime.SessionOptions.__init__):
    """An idle pool spins, on the core that another test is using."""
    create(options)
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")


onnxruntime.SessionOptions.__init__ = _without_spinning


# Graphs are many small objects, and each full collection also walks all of PyTorch.
gc.set_threshold(200_000, 20, 100)


def pytest_collection_finish():
    if "torch" in sys.modules:
        from torch._export import utils
        from torch.onnx._internal.exporter._registration import ONNXRegistry

        # Each export would parse all its translations, and look up all its operators, again.
        ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
        utils._materialize_cpp_cia_ops = functools.cache(utils._materialize_cpp_cia_ops)
    gc.freeze()


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """What earlier files imported and cached lives on, and need not be walked again."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.freeze()  # Or the last collections, on the way out, take seconds.


@pytest.fixture(autouse=True, scope="session")
def _own_cache(tmp_path_factory):
    """One for all of xdist's workers, so that they build each text model once."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if os.environ.get("PYTEST_XDIST_WORKER") else folder
    os.environ.setdefault("ONNXSEQ_CACHE", str(shared / "cache"))


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _same_weights_in_any_order():
    nn.seed(0)


@pytest.fixture(autouse=sys.platform == "win32")
def _skip_without_links(monkeypatch, tmp_path):  # pytest makes a link to that folder.
    """Windows makes them only for some users. Wine 8 says that it has, and makes none."""

    def symlink(target, link, *args, make=os.symlink):
        with suppress(OSError):
            make(target, link, *args)
        if not os.path.lexists(link):
            pytest.skip("needs symbolic links")

    monkeypatch.setattr(os, "symlink", symlink)
