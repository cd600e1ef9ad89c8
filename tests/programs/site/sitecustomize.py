"""Runs first in the tests' subprocesses, to save them seconds of imports."""

import gc
import sys
from types import SimpleNamespace

# We use nothing of this module, which imports PyTorch and transformers where they are installed.
sys.modules["onnxruntime_extensions.cvt"] = SimpleNamespace(gen_processing_models=None)
gc.set_threshold(200_000)  # A fifth of the time of imports is spent collecting.
