"""Variable-length sequences for ONNX, without paying for padding.

Each name is imported on first use. That takes a second, during which the command line has to be
running already, to answer Ctrl-C.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxseq.errors import Error

__all__ = [
    "Error",
    "Ragged",
    "Session",
    "TextModel",
    "Trainer",
    "export",
    "grad",
    "library_path",
    "nn",
    "operator",
    "pack",
    "register",
    "run",
    "validate",
]

if TYPE_CHECKING:
    from onnxseq import nn
    from onnxseq.api.export import export
    from onnxseq.api.grad import grad
    from onnxseq.api.pack import pack
    from onnxseq.checking.validate import validate
    from onnxseq.datasets.run import run
    from onnxseq.graph.definition import operator
    from onnxseq.ragged import Ragged
    from onnxseq.runtime.backends.native import library_path, register
    from onnxseq.runtime.session import Session
    from onnxseq.text.model import TextModel
    from onnxseq.training.trainer import Trainer

    __version__: str
else:
    _HOMES = {
        "Ragged": "ragged",
        "Session": "runtime.session",
        "TextModel": "text.model",
        "Trainer": "training.trainer",
        "export": "api.export",
        "grad": "api.grad",
        "library_path": "runtime.backends.native",
        "operator": "graph.definition",
        "pack": "api.pack",
        "register": "runtime.backends.native",
        "run": "datasets.run",
        "validate": "checking.validate",
    }

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("importlib.metadata").version("onnxseq")
        if name not in __all__:
            raise AttributeError(f"module 'onnxseq' has no attribute {name!r}")
        if name != "TextModel":  # It opens a cached model without them, in half the time.
            import_module("onnxseq.ops")  # The built-in operators register before any of a user's.
        if name == "nn":
            return import_module("onnxseq.nn")
        globals()[name] = getattr(import_module(f"onnxseq.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__, "__version__"})
