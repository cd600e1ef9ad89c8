"""From a layer and example inputs to an ONNX model."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxseq.errors import Error, InputError
from onnxseq.graph.building import INT64, IR_VERSION, constant, dims
from onnxseq.graph.checks import checked_lengths
from onnxseq.graph.emit import finish
from onnxseq.model import signature
from onnxseq.model.protos import check_size
from onnxseq.model.signature import LENGTHS_SUFFIX, Port
from onnxseq.nn.examples import Example, readings
from onnxseq.nn.flow import Flow, Flows
from onnxseq.nn.layer import Layer
from onnxseq.nn.scope import FixSizes, Scope
from onnxseq.ragged import Ragged


@dataclass(frozen=True)
class Built:
    model: onnx.ModelProto
    runs_user_code: bool  # inside VariableLength, where only running it shows that it is safe
    # The data of initializers that `model` only declares.
    held_back: dict[str, np.ndarray]
    weight_files: list[Path]  # the external data that it was read from


def build(layer: Layer, args: tuple[Any, ...] | None, hold_back: int | None = None) -> Built:
    """Weights of `hold_back` bytes or more are left out of the model, which saves two copies."""
    errors: list[Error] = []
    for examples in readings(args):
        if isinstance(examples, Error):
            errors.append(examples)
            continue
        fixed: set[str] = set()
        while True:
            try:
                return _Builder(layer, fixed).build(examples, hold_back)
            except FixSizes as request:
                fixed |= request.symbols
            except InputError as error:
                errors.append(error)
                break
    raise errors[0]


class _Builder:
    def __init__(self, layer: Layer, fixed: set[str]) -> None:
        self.layer, self.fixed = layer, fixed
        self.free_sizes: dict[str, int] = {}
        self.scope = Scope(layer, self.free_sizes)
        self.op = self.scope.op
        self.checked: dict[ir.Value, ir.Value] = {}  # lengths after their check: as they came in

    def build(self, examples: tuple[Example, ...], hold_back: int | None) -> Built:
        if not examples:
            raise Error("expected at least one example input")
        single = len(examples) == 1
        x, inputs = self._declare(examples[0] if single else examples, "x")
        outputs = self._publish(self.scope.apply(self.layer, x), "y")
        graph = self.op.builder.graph
        if not graph.outputs:
            self.op.builder.add_output(constant(self.op, [], INT64), "y_empty")
        self._drop_repeated_checks()
        names = self._name_sizes()
        ample: dict[str, int] = {}
        for symbol, size in self.scope.ample_sizes.items():
            name = names.get(symbol, symbol)
            ample[name] = max(ample.get(name, 0), size)
        metadata = signature.to_metadata(
            (inputs,) if single else inputs, outputs, self.scope.mixes_batch, ample
        )
        check_size(sum(weight.const_value.nbytes for weight in graph.initializers.values()))
        held = {} if hold_back is None else self._hold_back(hold_back)
        model = finish(self.op, metadata)
        return Built(model, self.scope.runs_user_code, held, self.scope.weight_files)

    def _hold_back(self, least: int) -> dict[str, np.ndarray]:
        held = {}
        for name, value in self.op.builder.graph.initializers.items():
            if (tensor := value.const_value).nbytes >= least:
                held[name] = tensor.numpy()
                value.const_value = ir.ExternalTensor(
                    name, None, None, tensor.dtype, shape=tensor.shape, name=name
                )
        return held

    def _declare(self, example: Example, name: str) -> tuple[Flows, signature.Tree]:
        if isinstance(example, tuple):
            pairs = [self._declare(e, _entry_name(name, i)) for i, e in enumerate(example)]
            return tuple(flow for flow, _ in pairs), tuple(port for _, port in pairs)
        array = example.values if isinstance(example, Ragged) else example
        shape: list[int | str] = []
        for axis, size in enumerate(array.shape):
            if axis == 0 and isinstance(example, Ragged):
                shape.append(f"{name}_steps")
            elif (symbol := f"{name}_dim{axis}") in self.fixed:
                shape.append(size)
            else:
                shape.append(symbol)
                self.free_sizes[symbol] = size
        sizes = zip(shape, array.shape, strict=True)
        self.scope.example_sizes |= {dim: size for dim, size in sizes if isinstance(dim, str)}
        dtype = ir.DataType.from_numpy(np.dtype(array.dtype.name))
        value = self.op.builder.input(name, dtype, shape)
        if not isinstance(example, Ragged):
            return Flow(value), Port(name, None, None)
        self.scope.batch_sizes.add(batch := f"{name}_batch")
        self.scope.example_sizes[batch] = len(example)
        lengths = self.op.builder.input(name + LENGTHS_SUFFIX, INT64, [batch])
        checked = checked_lengths(self.op, value, lengths, f"input {name}")
        self.checked[checked] = lengths
        return Flow(value, checked), Port(name, None, None, ragged=True)

    def _publish(self, y: Flows, name: str) -> signature.Tree:
        if not isinstance(y, Flow):
            return tuple(self._publish(entry, _entry_name(name, i)) for i, entry in enumerate(y))
        for value, suffix in ((y.value, ""), (y.lengths, LENGTHS_SUFFIX)):
            if value is not None:
                taken = value.producer() is None or value.is_graph_output() or value in self.checked
                self.op.builder.add_output(
                    self.op.Identity(value) if taken else value, name + suffix
                )
        return Port(name, None, None, ragged=y.lengths is not None)

    def _drop_repeated_checks(self) -> None:
        """A recurrence checks its lengths itself, and at batch 1 a second check is felt."""
        RemoveUnusedNodesPass()(ir.Model(self.op.builder.graph, ir_version=IR_VERSION))
        for checked, raw in self.checked.items():
            if any(node.domain == "onnxseq.rnn" for node in checked.consumers()):
                checked.replace_all_uses_with(raw)

    def _name_sizes(self) -> dict[str, str]:
        """Gives sizes that must be equal one name, and leaves those that are derived unnamed."""
        graph = self.op.builder.graph
        names = {str(d): str(d) for x in graph.inputs for d in dims(x) if not isinstance(d, int)}
        for a, b in self.scope.equal_sizes:
            keep, drop = sorted((names[a], names[b]), key=lambda s: (not s.endswith("_batch"), s))
            names = {old: keep if new == drop else new for old, new in names.items()}
        for value in (*graph.inputs, *(v for node in graph for v in node.outputs)):
            if value.shape is not None:
                value.shape = ir.Shape(
                    d if isinstance(d, int) else names.get(str(d)) for d in value.shape
                )
        return names


def _entry_name(table: str, index: int) -> str:
    return f"{table}{index}" if len(table) == 1 else f"{table}_{index}"
