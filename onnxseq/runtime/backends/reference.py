"""The `reference` backend: numpy, through onnx.reference."""

from __future__ import annotations

import traceback
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun, RuntimeContextError
from onnx.reference.ops import load_op

from onnxseq.errors import Error
from onnxseq.graph.building import IR_VERSION
from onnxseq.graph.definition import find
from onnxseq.model.operators import operator_of, without_functions
from onnxseq.model.protos import opsets_of, walk
from onnxseq.model.weight_store import array_of, is_reference, take_in
from onnxseq.runtime.backends.onnxruntime import open_session, uses_extensions
from onnxseq.runtime.backends.options import new_options
from onnxseq.runtime.reference.corrections import corrections


class ReferenceBackend:
    def __init__(self, model: onnx.ModelProto, *, any_precision: bool = False) -> None:
        """`any_precision` lets float64 into float32 operators, for finite differences."""
        plain = ir.to_proto(without_functions(model))
        for node in walk(plain.graph.node):
            for tensor in filter(is_reference, (entry.t for entry in node.attribute)):
                take_in(tensor)
        opsets = opsets_of(plain)
        kinds = {(node.domain, node.op_type) for node in walk(plain.graph.node)}
        ours = {kind for kind in kinds if find(*kind, opsets)}
        #: The operators that have no reference, and run on unoptimised onnxruntime instead.
        self.borrowed = sorted(kind for kind in kinds - ours if not _has_reference(*kind, opsets))
        new_ops = [
            *corrections(opsets.get("", 1)),
            *(
                type(name, (_Defined,), {"op_domain": domain, "checks_types": not any_precision})
                for domain, name in ours
            ),
            *(type(name, (_Borrowed,), {"op_domain": domain}) for domain, name in self.borrowed),
        ]
        try:
            self._evaluator = _Evaluator(plain, new_ops=new_ops)
        except Error:
            raise
        except Exception as error:
            raise Error(f"the reference cannot load the model: {error}") from error

    def run(self, output_names: Sequence[str] | None, feeds: Mapping[str, Any]) -> list[Any]:
        if unknown := set(output_names or ()) - set(self._evaluator.output_names):
            raise Error(f"the model has no output named {', '.join(sorted(unknown))}")
        try:
            with np.errstate(all="ignore"), warnings.catch_warnings():
                warnings.simplefilter("ignore", RuntimeWarning)
                return list(self._evaluator.run(output_names, dict(feeds)))
        except Error:
            raise
        except Exception as error:
            cause = error.__cause__ or error
            raise Error(f"the model failed{_failed_node(error)}: {cause}") from error


class _Evaluator(ReferenceEvaluator):
    def retrieve_external_data(self, initializer: onnx.TensorProto) -> np.ndarray:
        if is_reference(initializer):
            return array_of(initializer)
        return super().retrieve_external_data(initializer)


class _Custom(OpRun):
    def _load_attributes(self) -> None:
        """Leaves them on the node. OpRun would take defaults from a standard namesake."""
        self.has_linked_attribute, self.attributes_names_ = False, set()


class _Defined(_Custom):
    checks_types: bool

    def _run(self, *arrays: np.ndarray | None) -> tuple[np.ndarray, ...]:
        operator = operator_of(self.onnx_node, self.run_params["opsets"])
        assert operator is not None
        return operator.evaluate(*arrays) if self.checks_types else operator.compute(*arrays)


class _Borrowed(_Custom):
    _session: onnxruntime.InferenceSession | None = None

    def _run(self, *arrays: np.ndarray | None) -> tuple[Any, ...]:
        node = self.onnx_node
        feeds = {name: a for name, a in zip(node.input, arrays, strict=True) if a is not None}
        self._session = self._session or self._open(feeds)
        results = iter(self._session.run(None, feeds))
        return tuple(next(results) if name else np.empty(0) for name in node.output)

    def _open(self, feeds: Mapping[str, np.ndarray]) -> onnxruntime.InferenceSession:
        helper = onnx.helper
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), None)
            for name, a in feeds.items()
        ]
        outputs = [helper.make_empty_tensor_value_info(name) for name in self.output if name]
        model = helper.make_model(
            helper.make_graph([self.onnx_node], "borrowed", inputs, outputs),
            ir_version=IR_VERSION,
            opset_imports=[
                helper.make_opsetid(*pair) for pair in self.run_params["opsets"].items()
            ],
        )
        options = new_options(threads=1)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        return open_session(model, options, extensions=uses_extensions(model))


def _has_reference(domain: str, name: str, opsets: Mapping[str, int]) -> bool:
    if domain:
        return False
    try:
        load_op(domain, name, opsets.get(""), evaluator_cls=ReferenceEvaluator)
    except RuntimeContextError:
        return True  # Its function body is built once the types are known.
    except (NotImplementedError, RuntimeError, ValueError):
        return False
    return True


def _failed_node(error: Exception) -> str:
    """onnx.reference does not say which node raised, but its stack does."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if isinstance(step := frame.f_locals.get("self"), OpRun):
            node = step.onnx_node
            return f" at {node.op_type} node {node.name or node.output[0]!r}"
    return ""
