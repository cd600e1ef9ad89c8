"""`Session`: one way to call a model on any backend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import onnx

from onnxseq.errors import Error, InputError
from onnxseq.runtime import native
from onnxseq.runtime.feeds import check_feeds, flatten, summarise, unflatten
from onnxseq.runtime.files import ModelSource, read_model, walk
from onnxseq.runtime.gradient_io import GradientCalls, GradientPorts
from onnxseq.runtime.nodes import check_nodes
from onnxseq.runtime.onnxruntime_backend import (
    new_options,
    open_session,
    run_into,
    translate,
    uses_extensions,
)
from onnxseq.runtime.signature import Signature

BACKENDS = ("reference", "extensions", "portable", "native")


class Backend(Protocol):
    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], /) -> list[Any]: ...


class Session:
    """A loaded model. Call it with arrays, ragged batches and tables, from any number of threads.

    `backend` is `auto` (native where it is built, else portable), `native`, `portable`,
    `extensions` or `reference`. `threads` and `providers` go to onnxruntime.
    """

    def __init__(
        self,
        model: ModelSource,
        backend: str = "auto",
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
    ) -> None:
        if backend not in ("auto", *BACKENDS):
            raise Error(f"expected a backend of auto, {', '.join(BACKENDS)}, got {backend!r}")
        if threads is not None and not (
            isinstance(threads, int | np.integer) and 0 < threads <= 4096
        ):
            raise Error(f"expected threads from 1 to 4096, or None for all, got {threads!r}")
        if backend == "auto":
            backend = "native" if native.is_built() else "portable"
        self.backend = backend
        # onnxruntime reads external data by itself, and then takes models beyond 2 GiB.
        proto = read_model(model, external_data=backend in ("reference", "extensions"))
        check_nodes(proto)
        self._signature = Signature.of(proto)
        ports = GradientPorts.of(proto)
        self._gradients = ports and GradientCalls(proto, ports)
        self._output_names = [output.name for output in proto.graph.output]
        self._aborts_on_empty = backend != "reference" and _has_bare_recurrence(
            proto, self._signature
        )
        self._backend = _open(model, proto, backend, threads and int(threads), providers)

    def __call__(self, /, *args: Any, **named: Any) -> Any:
        if self._gradients is not None:
            feeds, lengths = self._gradients.flatten(args, named)
            return self._gradients.unflatten(feeds, lengths, self._run_all(feeds))
        results = self._run_all(flatten(self._signature, args, named))
        return unflatten(self._signature.outputs, results)

    def _run_all(self, feeds: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self._output_names, self._run(self._output_names, feeds), strict=True))

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        """onnxruntime's `run`: flat tensors, of exactly the model's types, by name."""
        return self._run(output_names, feeds)

    def _run(
        self,
        output_names: Sequence[str] | None,
        given: Mapping[str, Any],
        state: Mapping[str, Any] = {},
        into: Mapping[str, np.ndarray] = {},
    ) -> list[Any]:
        """`state` is fed too, but no error lists it. `into` offers arrays to write outputs to."""
        feeds = {**given, **state} if state else given
        if self.backend == "reference":
            check_feeds(self._signature, feeds)
        elif self._aborts_on_empty:
            self._refuse_empty(feeds)
        try:
            if into and self.backend in ("native", "portable"):
                return run_into(self._backend, output_names, feeds, into)
            return self._backend.run(output_names, feeds)
        except Exception as error:
            failure = error
        check_feeds(self._signature, feeds)
        explained = translate(failure, "the model failed")
        came = summarise(self._signature, given)
        raise type(explained)(f"{explained} (inputs: {came})") from (
            None if isinstance(explained, InputError) else failure
        )

    def _refuse_empty(self, feeds: Mapping[str, Any]) -> None:
        for name, array in feeds.items():
            if isinstance(array, np.ndarray) and array.ndim > 1 and array.size == 0:
                raise InputError(
                    f"input {name}: expected at least one row and one step, got "
                    f"{list(array.shape)}. onnxruntime's own LSTM and GRU abort the process on less"
                )

    def __repr__(self) -> str:
        return f"<onnxseq.Session on the {self.backend} backend>"


def _open(
    source: ModelSource,
    model: onnx.ModelProto,
    backend: str,
    threads: int | None,
    providers: Sequence[Any] | None,
) -> Backend:
    # These two are slow to import, and serving needs neither.
    if backend == "reference":
        from onnxseq.runtime.reference import ReferenceBackend

        return ReferenceBackend(model)
    if backend == "extensions":
        from onnxseq.runtime.extensions import ExtensionsBackend

        return ExtensionsBackend(model, threads, providers)
    options = new_options(threads)
    if backend == "native":
        native.register(options)
    return open_session(source, options, providers, extensions=uses_extensions(model))


def _has_bare_recurrence(model: onnx.ModelProto, signature: Signature) -> bool:
    nodes = () if signature.built_here else walk(model.graph.node)
    return any(node.op_type in ("LSTM", "GRU") and not node.domain for node in nodes)
