"""Creating an onnxruntime session, as the portable, native and extensions backends do."""

from __future__ import annotations

import gc
import os
import re
import threading
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np
import onnx
import onnxruntime

from onnxseq.environment import restoring
from onnxseq.errors import Error, InputError
from onnxseq.graph.checks import failed_check
from onnxseq.model.external_data import from_common_folder
from onnxseq.model.protos import all_nodes, copied, serialize
from onnxseq.model.reading import ModelSource
from onnxseq.model.weight_store import is_large, lightened, references
from onnxseq.runtime.backends.options import return_freed_memory

EXTENSIONS_DOMAINS = ("ai.onnx.contrib", "com.microsoft.extensions")
_DATA_FOLDER = "session.model_external_initializers_file_folder_path"
_importing = threading.Lock()


def import_extensions() -> ModuleType:
    try:
        # Its import sets this, which would give every later child process protobuf in pure Python.
        with _importing, restoring("PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"):
            import onnxruntime_extensions
    except ImportError as error:
        raise Error(
            f"onnxruntime-extensions is needed here, and does not import ({error}). "
            "It has no release for Python 3.14 or later"
        ) from None
    return onnxruntime_extensions


def uses_extensions(model: onnx.ModelProto) -> bool:
    return any(node.domain in EXTENSIONS_DOMAINS for node in all_nodes(model))


def open_session(
    source: ModelSource,
    options: onnxruntime.SessionOptions,
    providers: Sequence[Any] | None = None,
    *,
    extensions: bool = False,
    data_folder: str | None = None,
) -> onnxruntime.InferenceSession:
    if isinstance(source, onnx.ModelProto) and references(source := lightened(source)):
        make_room(source)
        data_folder = from_common_folder(references(source := copied(source)))
    if data_folder is not None:
        options.add_session_config_entry(_DATA_FOLDER, data_folder)
    if extensions:
        options.register_custom_ops_library(import_extensions().get_library_path())
    providers = [providers] if isinstance(providers, str) else providers or ["CPUExecutionProvider"]
    available = onnxruntime.get_available_providers()
    for provider in providers:
        if (name := provider if isinstance(provider, str) else provider[0]) not in available:
            raise Error(f"this onnxruntime has no provider {name}, only {', '.join(available)}")
    content = serialize(source) if isinstance(source, onnx.ModelProto) else os.fspath(source)
    try:
        return onnxruntime.InferenceSession(content, options, providers, enable_fallback=False)
    except Exception as error:
        raise translate(error, "onnxruntime cannot load the model") from error


def make_room(model: onnx.ModelProto) -> None:
    if is_large(model):
        gc.collect()  # Earlier sessions and weights linger in cycles.
        return_freed_memory()


def core_of(session: Any) -> Any:
    """Private. The Python wrapper calls it after microseconds of checks, which it repeats."""
    return session._sess


def run_into(
    session: Any, names: Any, feeds: Mapping[str, Any], into: Mapping[str, np.ndarray]
) -> list[Any]:
    """`session.run`, with some outputs written straight to arrays that may also be inputs."""
    binding = session.io_binding()
    arrays = {name: np.asarray(array, order="C") for name, array in feeds.items()}
    for name, array in arrays.items():
        binding.bind_cpu_input(name, array)
    for name in names:
        if (to := into.get(name)) is None:
            binding.bind_output(name)
        else:
            binding.bind_output(name, "cpu", 0, to.dtype, to.shape, to.ctypes.data)
    session.run_with_iobinding(binding)
    results = zip(names, binding.get_outputs(), strict=True)
    return [into[name] if name in into else result.numpy().copy() for name, result in results]


def translate(error: Exception, context: str) -> Error:
    """Our error for one of onnxruntime's, whose classes share no base."""
    if isinstance(error, Error):
        return error
    if check := failed_check(str(error)):
        return InputError(check)
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = text.replace("Non-zero status code returned while running ", "")
    # It prefixes a source file and a C++ signature to many messages.
    text = re.sub(r"/\S+\.(?:cc|h):\d+ .*?\)(?: const)?(?: \[with .*?\])? ", "", text)
    text = re.sub(r"\b[A-Z]:\\\S+\.(?:cc|h):\d+ \S+ ", "", text)  # MSVC gives only the name.
    return Error(f"{context}: {' '.join(text.split())}")
