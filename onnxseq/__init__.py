"""Variable-length sequences for ONNX, without paying for padding."""

from importlib.metadata import version

from onnxseq import nn
from onnxseq.api.export import export
from onnxseq.api.grad import grad
from onnxseq.api.pack import pack
from onnxseq.checking.validate import validate
from onnxseq.errors import Error
from onnxseq.graph.definition import operator
from onnxseq.ragged import Ragged
from onnxseq.runtime.backends.native import library_path, register
from onnxseq.runtime.session import Session
from onnxseq.training.trainer import Trainer

__version__ = version("onnxseq")
__all__ = [
    "Error",
    "Ragged",
    "Session",
    "Trainer",
    "export",
    "grad",
    "library_path",
    "nn",
    "operator",
    "pack",
    "register",
    "validate",
]
