"""Optional packages, imported on first use."""

from importlib import import_module
from typing import Any

from onnxseq.errors import Error


def require(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise Error(
            f"{purpose} needs {module.partition('.')[0]}, which does not import ({error}). "
            f"Install it with: pip install 'onnxseq[{extra}]'"
        ) from None
