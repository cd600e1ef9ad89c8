"""Runs first in the tests' subprocesses, where importing transformers would only cost seconds.

onnxruntime-extensions imports it wherever it is installed.
"""

import gc
import sys

sys.modules["transformers"] = None
gc.set_threshold(200_000)  # A fifth of the time of imports is spent collecting.
