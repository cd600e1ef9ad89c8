"""Reading, normalising, editing and saving a model, and its signature."""

import onnxseq.ops  # noqa: F401  Whoever reads a model finds the built-in operators registered.
