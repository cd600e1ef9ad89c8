"""The inputs and outputs that `grad` adds, and how a Session is called with them."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxseq.errors import Error, InputError
from onnxseq.model.protos import metadata_of
from onnxseq.model.signature import Named, Port, Signature, Tree, leaves
from onnxseq.ragged import unchecked
from onnxseq.runtime.feeds import Feeds, flatten, unflatten

METADATA_KEY = "onnxseq.gradient"
FORMAT_VERSION = 1
SUFFIX = "_grad"


class Gradients(NamedTuple):
    outputs: Any  # as the original model returns them
    inputs: Any  # shaped like the arguments, with None where no gradient was asked for
    weights: dict[str, np.ndarray]


class GradientPorts(NamedTuple):
    outputs: tuple[str, ...]  # each has an input `<name>_grad`
    wrt: tuple[str, ...]  # each has an output `<name>_grad`

    @classmethod
    def of(cls, model: onnx.ModelProto) -> GradientPorts | None:
        """None for any other model, and for one that has been edited since."""
        if (text := metadata_of(model, METADATA_KEY)) is None:
            return None
        try:
            stored = json.loads(text)
            if stored["version"] != FORMAT_VERSION:
                raise Error(f"the model's {METADATA_KEY} metadata needs a newer onnxseq")
            ports = cls(tuple(stored["outputs"]), tuple(stored["wrt"]))
            given, returned = ({name + SUFFIX for name in names} for names in ports)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise Error(f"the model's {METADATA_KEY} metadata is damaged: {error}") from None
        inputs, outputs = (
            {v.name for v in side} for side in (model.graph.input, model.graph.output)
        )
        return ports if given <= inputs and returned | set(ports.outputs) <= outputs else None

    def to_metadata(self) -> dict[str, str]:
        return {METADATA_KEY: json.dumps({"version": FORMAT_VERSION, **self._asdict()})}


class GradientCalls:
    """Calls take the original arguments, then the outputs' gradients shaped like the outputs."""

    def __init__(self, model: onnx.ModelProto, ports: GradientPorts) -> None:
        graph, self._ports = model.graph, ports
        outline = onnx.ModelProto(metadata_props=model.metadata_props)
        given, returned = ({name + SUFFIX for name in side} for side in ports)
        outline.graph.input.extend(x for x in graph.input if x.name not in given)
        outline.graph.output.extend(y for y in graph.output if y.name not in returned)
        outline.graph.initializer.extend(onnx.TensorProto(name=t.name) for t in graph.initializer)
        outline.graph.node.extend(onnx.NodeProto(domain=d) for d in {n.domain for n in graph.node})
        self._forward = Signature.of(outline)
        seeds = self._seeds(self._forward.outputs)
        self._signature = dataclasses.replace(self._forward, inputs=(*self._forward.inputs, seeds))
        self._ragged = [port for port in leaves(self._forward.outputs) if port.ragged]

    def flatten(self, args: Sequence[Any], named: Mapping[str, Any]) -> tuple[Feeds, Feeds]:
        """The feeds, and the lengths that came with the gradient of each ragged output."""
        feeds = flatten(self._signature, args, named)
        seeds = {port.lengths: self._seeds(port) for port in self._ragged}
        return feeds, {name: feeds.pop(seed.lengths) for name, seed in seeds.items() if seed}

    def unflatten(self, feeds: Feeds, lengths: Feeds, results: Mapping[str, Any]) -> Gradients:
        for name, given in lengths.items():
            if not np.array_equal(given, results[name]):
                raise InputError(f"expected a gradient with {name} = {results[name]}, got {given}")

        def gradient(port: Port) -> Any:
            values = results[port.name + SUFFIX] if port.name in self._ports.wrt else None
            return (
                values
                if values is None or not port.ragged
                else unchecked(values, feeds[port.lengths])
            )

        inputs = _map_ports(gradient, self._forward.inputs)
        names = {port.name for port in leaves(self._forward.inputs)}
        return Gradients(
            unflatten(self._forward.outputs, results),
            inputs[0] if len(inputs) == 1 else inputs,
            {name: results[name + SUFFIX] for name in self._ports.wrt if name not in names},
        )

    def _seeds(self, outputs: Tree) -> Any:
        """The ports of their gradients, in the same tables. An output without one is left out."""
        if isinstance(outputs, Port):
            seed = dataclasses.replace(outputs, name=outputs.name + SUFFIX)
            return seed if outputs.name in self._ports.outputs else None
        seeds = [self._seeds(entry) for entry in outputs]
        if isinstance(outputs, Named):
            pairs = zip(outputs.names, seeds, strict=True)
            return Named.of({name: seed for name, seed in pairs if seed is not None})
        return tuple(seed for seed in seeds if seed is not None)


def _map_ports(function: Callable[[Port], Any], tree: Tree) -> Any:
    if isinstance(tree, Port):
        return function(tree)
    return tuple(_map_ports(function, entry) for entry in tree)
