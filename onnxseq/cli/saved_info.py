"""What `info` says of a file that Torch7 or BigDL saved."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from onnxseq.checking.report import table
from onnxseq.convert.saved.module import Module, Saved
from onnxseq.convert.saved.translate import RULES, unknown_classes
from onnxseq.errors import printable


def facts_of(saved: Saved) -> dict[str, Any]:
    def describe(module: Module, place: str) -> dict[str, Any]:
        return {
            "place": place,
            "class": module.kind,
            "label": str(module),
            "known": module.kind in RULES[saved.framework],
            "weights": {name: list(array.shape) for name, array in module.weights.items()},
            "layers": [
                describe(child, f"{place}.{index}" if place else str(index))
                for index, child in enumerate(module.children)
            ],
        }

    return {
        "framework": saved.framework,
        "format": saved.format,
        "model_key": saved.model_key,
        "model": saved.model and describe(saved.model, ""),
        "unknown_classes": unknown_classes(saved),
        "entries": saved.entries,
        "problem": saved.problem or None,
    }


def format_facts(facts: dict[str, Any]) -> str:
    title = f"{facts['framework']}, {facts['format']}"
    if facts["model_key"]:
        title += f", with the model under {facts['model_key']}"
    parts = [printable(title)]
    if facts["model"]:
        parts.append("\n".join(_tree(facts["model"])))
    if facts["entries"]:
        parts.append(table(["entry", "value"], facts["entries"].items()))
    if facts["unknown_classes"]:
        parts.append(printable(f"unknown classes: {', '.join(facts['unknown_classes'])}"))
    if facts["problem"]:
        parts.append(printable(facts["problem"]))
    return "\n\n".join(parts)


def _tree(layer: dict[str, Any]) -> Iterator[str]:
    weights = "".join(f"  {name} {shape}" for name, shape in layer["weights"].items())
    yield layer["label"] + weights + ("" if layer["known"] else "  (unknown)")
    for index, child in enumerate(layer["layers"]):
        last = index == len(layer["layers"]) - 1
        first, *rest = _tree(child)
        yield f"{'└─' if last else '├─'} {index}: {first}"
        yield from (f"{'   ' if last else '│  '}{line}" for line in rest)
