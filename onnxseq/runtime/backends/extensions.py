"""The `extensions` backend: each operator's numpy definition, run inside onnxruntime.

An onnxruntime-extensions kernel has fixed types, no optional inputs, and cannot safely be added
once its domain is in use. So a node becomes a short chain, `Put` per input, one `Apply`, `Get` per
output, that passes handles to arrays kept on the Python side. A few kernels, registered once in
a private domain, then serve every operator, including those that users define later.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass
from onnx_ir.traversal import RecursiveGraphIterator

from onnxseq.errors import Error
from onnxseq.graph.building import INT64, dtype_of
from onnxseq.graph.definition import Operator, find, instantiate
from onnxseq.model.operators import operator_of, our_nodes, without_functions
from onnxseq.model.protos import opsets_of
from onnxseq.runtime.backends.onnxruntime import import_extensions, open_session
from onnxseq.runtime.backends.options import new_options

DOMAIN = "onnxseq.private.python"
_TYPES = {
    "float32": "float",
    "float64": "double",
    "int8": "int8",
    "int32": "int32",
    "int64": "int64",
    "bool": "bool",
}
_ABSENT = -1
_registration = threading.Lock()
_run = threading.local()  # onnxruntime calls the kernels on the thread that started the run.


class ExtensionsBackend:
    def __init__(
        self, model: onnx.ModelProto, threads: int | None, providers: Sequence[Any] | None
    ) -> None:
        with _registration:
            _register_kernels()
        self._session = open_session(
            _rewrite(model), new_options(threads), providers, extensions=True
        )

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        _run.held, _run.error = [], None
        try:
            return self._session.run(output_names, feeds)
        except Exception:
            if _run.error is None:
                raise
            raise _run.error from None
        finally:
            del _run.held, _run.error


def _hold(item: Any) -> np.ndarray:
    _run.held.append(item)
    return np.array([len(_run.held) - 1], np.int64)


def _put(array: np.ndarray) -> np.ndarray:
    return _hold(np.array(array))


def _apply(handles: np.ndarray, call: str) -> np.ndarray:
    """An exception would abort the process. An empty result fails the Reshape that follows."""
    try:
        operator, types = _parse(call)
        results = operator.evaluate(*(None if h == _ABSENT else _run.held[h] for h in handles))
        for handle in handles[handles != _ABSENT]:
            _run.held[handle] = None
        if [result.dtype.name for result in results[: len(types)]] != types:
            returned = [result.dtype.name for result in results]
            raise Error(f"{operator.label()}: its body gives {types}, but its reference {returned}")
        return _hold(list(results))
    except BaseException as error:
        _run.error = error
        return np.empty(0, np.int64)


class _Verbatim:
    """Stands in for an array, which the library would otherwise pass through a Python list."""

    def __init__(self, array: np.ndarray) -> None:
        self.shape, self._array = array.shape, array

    def flatten(self) -> _Verbatim:
        return self

    def tolist(self) -> np.ndarray:
        return self._array.ravel()


def _get(handle: np.ndarray, index: int) -> _Verbatim:
    results = _run.held[handle[0]]
    array, results[index] = results[index], None
    return _Verbatim(array)


def _parse(call: str) -> tuple[Operator, list[str]]:
    domain, name, since, attributes, types = json.loads(call)
    definition = find(domain, name, {domain: since})
    assert definition is not None
    return instantiate(definition, attributes), types


@cache
def _register_kernels() -> None:
    library = import_extensions()
    kinds, handle = library.PyOp, library.PyOp.dt_int64

    def add(name: str, function: Any, takes: int, gives: int, **attributes: int) -> None:
        library.onnx_op(
            op_type=f"{DOMAIN}::{name}", inputs=[takes], outputs=[gives], attrs=attributes
        )(function)

    add("Apply", _apply, handle, handle, call=kinds.dt_string)
    for dtype, kind in _TYPES.items():
        add(f"Put_{dtype}", _put, getattr(kinds, f"dt_{kind}"), handle)
        add(f"Get_{dtype}", _get, handle, getattr(kinds, f"dt_{kind}"), index=kinds.dt_int64)


def _rewrite(model: onnx.ModelProto) -> onnx.ModelProto:
    if any(our_nodes(model)):
        model = onnx.shape_inference.infer_shapes(model)
    rewritten, opsets = without_functions(model), opsets_of(model)
    for node in list(RecursiveGraphIterator(rewritten.graph)):
        if (operator := operator_of(node, opsets)) is not None:
            _replace(node, operator)
    rewritten.opset_imports[DOMAIN] = 1
    rewritten.opset_imports.setdefault("", 21)
    NameFixPass()(rewritten)
    return ir.to_proto(rewritten)


def _replace(node: ir.Node, operator: Operator) -> None:
    def type_name(value: ir.Value) -> str:
        name = "an unknown type" if value.dtype is None else dtype_of(value).numpy().name
        operator.expect(name in _TYPES, f"tensors of type {', '.join(_TYPES)}", name)
        return name

    tape = ir.tape.Tape()

    def integers(value: int) -> ir.Value:
        return tape.op("Constant", [], {"value": ir.tensor([value], INT64)})

    handles = [
        integers(_ABSENT) if x is None else tape.op(f"Put_{type_name(x)}", [x], domain=DOMAIN)
        for x in node.inputs
    ]
    types = [type_name(y) for y in node.outputs]
    call = json.dumps([node.domain, node.op_type, operator.since, operator.attributes(), types])
    applied = tape.op(
        "Apply", [tape.op("Concat", handles, {"axis": 0})], {"call": call}, domain=DOMAIN
    )
    result = tape.op("Reshape", [applied, integers(1)])
    outputs = [
        tape.op(f"Get_{name}", [result], {"index": i}, domain=DOMAIN)
        for i, name in enumerate(types)
    ]
    assert node.graph is not None
    ir.convenience.replace_nodes_and_values(
        node.graph, node, [node], list(tape.nodes), node.outputs, outputs
    )
