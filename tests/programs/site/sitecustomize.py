"""Runs first in the tests' subprocesses, where importing transformers would only cost seconds.

onnxruntime-extensions imports it wherever it is installed.
"""

import sys

sys.modules["transformers"] = None
