"""Finding and loading the C++ kernels."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from onnxseq.errors import Error

if TYPE_CHECKING:
    import onnxruntime

_REGISTERED = "onnxseq.registered"


class Kernels(NamedTuple):
    instruction_set: str
    operators: frozenset[tuple[str, ...]]  # (domain, name)


def library_path() -> str:
    """The shared library with the native kernels, which any onnxruntime language can load."""
    library, reason = _find()
    if library is None:
        raise Error(f"the native kernels are not available: {reason}")
    return library


def register(session_options: onnxruntime.SessionOptions) -> onnxruntime.SessionOptions:
    """Adds the native kernels to `session_options`, unless it has them, and returns it."""
    kernels()  # Turns a wrong ONNXSEQ_MAX_ISA into our own error.
    try:
        session_options.get_session_config_entry(_REGISTERED)
    except RuntimeError:  # onnxruntime would refuse to load with the same domains twice.
        session_options.register_custom_ops_library(library_path())
        session_options.add_session_config_entry(_REGISTERED, "1")
    return session_options


def is_built() -> bool:
    return _find()[0] is not None


def kernels() -> Kernels:
    text = ctypes.create_string_buffer(4096)
    if _load(library_path()).OnnxseqDescribe(text, ctypes.c_size_t(len(text))):
        raise Error(text.value.decode(errors="replace"))
    instruction_set, *names = text.value.decode().splitlines()
    return Kernels(instruction_set, frozenset(tuple(name.split("::")) for name in names))


_load = cache(ctypes.CDLL)


@cache
def _find() -> tuple[str | None, str]:
    """The library's path, or why there is none."""
    # An editable install keeps the built files apart from the sources.
    for folder in (Path(root) / "lib" for root in sys.modules["onnxseq"].__path__):
        for library in sorted(folder.glob("*onnxseq.*")):
            try:
                _load(str(library))
            except OSError as error:
                return None, f"the library does not load: {error}"
            return str(library), ""
        if (note := folder / "not-built.txt").exists():
            return None, note.read_text().strip()
    return None, "onnxseq is running from its sources, and `pip install` builds the library"
