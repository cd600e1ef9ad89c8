"""A loaded model on one backend, run on flat tensors. `Session` is its public face."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx

from onnxseq.errors import Error, InputError
from onnxseq.files import stamp
from onnxseq.model.external_data import ExternalData, size_of
from onnxseq.model.operators import check_nodes
from onnxseq.model.protos import MOST_BYTES, nodes_outside_bodies, serialize
from onnxseq.model.reading import ModelSource, read_model
from onnxseq.model.signature import Signature
from onnxseq.model.weight_store import WeightStore, lightened, references
from onnxseq.runtime.backends import native
from onnxseq.runtime.backends.onnxruntime import (
    core_of,
    make_room,
    open_session,
    run_into,
    translate,
    uses_extensions,
)
from onnxseq.runtime.backends.options import check_threads, new_options, return_freed_memory
from onnxseq.runtime.feeds import check_feeds, summarise
from onnxseq.runtime.gradient_io import GradientCalls, GradientPorts

BACKENDS = ("reference", "extensions", "portable", "native")
_ON_ONNXRUNTIME = ("portable", "native")  # Their engine is its session.
_WORTH_TRIMMING = 2**22  # bytes of a model's files


class Backend(Protocol):
    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any], /) -> list[Any]: ...


class Runner:
    def __init__(
        self,
        model: ModelSource,
        backend: str = "auto",
        threads: int | None = None,
        providers: Sequence[Any] | None = None,
    ) -> None:
        if backend not in ("auto", *BACKENDS):
            raise Error(f"expected a backend of auto, {', '.join(BACKENDS)}, got {backend!r}")
        check_threads(threads)
        self.options = (backend, threads, providers)
        if backend == "auto":
            backend = "native" if native.is_built() else "portable"
        self.backend = backend
        proto = read_model(model, external_data=False)
        if isinstance(model, onnx.ModelProto):
            proto, external, files = lightened(proto), None, []
        else:
            external = ExternalData(proto, model)
            files = [Path(model), *external.files]
        check_nodes(proto)
        self.signature = Signature.of(proto)
        ports = GradientPorts.of(proto)
        self.gradients = ports and GradientCalls(proto, ports)
        self.output_names = [output.name for output in proto.graph.output]
        self._aborts_on_empty = backend != "reference" and _has_bare_recurrence(
            proto, self.signature
        )
        # onnxruntime holds on to these bytes too, so keeping them for a pickle costs nothing.
        self._content = None if files else serialize(proto)
        if external is not None and external.files:
            self.engine = _open_with_files(proto, external, backend, threads, providers)
        else:
            source = proto if references(proto) else self._content or model
            self.engine = _open(source, proto, None, backend, threads, providers)
            del source
        self.stamps = [stamp(file) for file in files]
        is_direct = backend in _ON_ONNXRUNTIME and not self._aborts_on_empty
        self._core = core_of(self.engine) if is_direct else None
        size = sum(file.stat().st_size for file in files) + sum(map(size_of, references(proto)))
        del proto, external
        if size > _WORTH_TRIMMING:
            return_freed_memory()

    def run_all(self, feeds: dict[str, Any]) -> list[Any]:
        """Every output, in the order of `output_names`, by the shortest way."""
        if self._core is None:
            return self.run(self.output_names, feeds)
        try:
            return self._core.run(self.output_names, feeds, None)
        except Exception as error:
            failure = error
        raise self._explain(failure, feeds, feeds)

    def results(self, feeds: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.output_names, self.run_all(feeds), strict=True))

    def run(
        self,
        output_names: Sequence[str] | None,
        given: Mapping[str, Any],
        state: Mapping[str, Any] = {},
        into: Mapping[str, np.ndarray] = {},
    ) -> list[Any]:
        """`state` is fed too, but no error lists it. `into` offers arrays to write outputs to."""
        feeds = {**given, **state} if state else given
        if self.backend == "reference":
            check_feeds(self.signature, feeds)
        elif self._aborts_on_empty:
            self._refuse_empty(feeds)
        try:
            if into and self.backend in _ON_ONNXRUNTIME:
                return run_into(self.engine, output_names, feeds, into)
            return self.engine.run(output_names, feeds)
        except Exception as error:
            failure = error
        raise self._explain(failure, feeds, given)

    def _explain(
        self, failure: Exception, feeds: Mapping[str, Any], given: Mapping[str, Any]
    ) -> Error:
        check_feeds(self.signature, feeds)
        explained = translate(failure, "the model failed")
        came = summarise(self.signature, given)
        error = type(explained)(f"{explained} (inputs: {came})")
        error.__cause__ = None if isinstance(explained, InputError) else failure
        return error

    def _refuse_empty(self, feeds: Mapping[str, Any]) -> None:
        for name, array in feeds.items():
            if isinstance(array, np.ndarray) and array.ndim > 1 and array.size == 0:
                raise InputError(
                    f"input {name}: expected at least one row and one step, got "
                    f"{list(array.shape)}. onnxruntime's own LSTM and GRU abort the process on less"
                )

    def portable_source(self) -> bytes | str:
        """The model with its weights, for another machine. Beyond 2 GiB, only its path."""
        if self._content is not None:
            return self._content
        for loaded in self.stamps:
            if not Path(loaded[0]).exists() or stamp(loaded[0]) != loaded:
                raise Error(f"cannot pickle the session: {loaded[0]} has changed since it loaded")
        path = self.stamps[0][0]
        fits = sum(size for _, size, _ in self.stamps) < MOST_BYTES - 2**20  # Fields have headers.
        return serialize(read_model(path)) if fits else path

    def __reduce__(self) -> tuple[Any, ...]:
        return reopen, (self.portable_source(), *self.options)


def reopen(source: bytes | str, *options: Any) -> Runner:
    """Pickles name this function."""
    return Runner(onnx.load_from_string(source) if isinstance(source, bytes) else source, *options)


def _open_with_files(
    model: onnx.ModelProto, external: ExternalData, backend: str, *options: Any
) -> Backend:
    """The weights are mapped from their files, so they may exceed 2 GiB."""
    if backend in _ON_ONNXRUNTIME:
        return _open(model, model, external.relocate(), backend, *options)
    with WeightStore() as store:
        store.admit(external)
        return _open(model, model, None, backend, *options)


def _open(
    source: Any,
    model: onnx.ModelProto,
    data_folder: str | None,
    backend: str,
    threads: int | None,
    providers: Sequence[Any] | None,
) -> Backend:
    # These two are slow to import, and serving needs neither.
    if backend == "reference":
        from onnxseq.runtime.backends.reference import ReferenceBackend

        make_room(model)
        return ReferenceBackend(model)
    if backend == "extensions":
        from onnxseq.runtime.backends.extensions import ExtensionsBackend

        return ExtensionsBackend(model, threads, providers)
    options = new_options(threads)
    if backend == "native":
        native.register(options)
    extensions = uses_extensions(model)
    return open_session(source, options, providers, extensions=extensions, data_folder=data_folder)


def _has_bare_recurrence(model: onnx.ModelProto, signature: Signature) -> bool:
    nodes = () if signature.built_here else nodes_outside_bodies(model)
    return any(node.op_type in ("LSTM", "GRU") and not node.domain for node in nodes)
