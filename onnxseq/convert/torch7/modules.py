"""Finds the model among the values of a `.t7` file."""

from __future__ import annotations

from collections import deque
from typing import Any

import numpy as np

from onnxseq.convert.saved.module import GRAPH_INPUT, Budget, Damaged, Module, Node, Saved, Wire
from onnxseq.convert.torch7 import reader
from onnxseq.convert.torch7.reader import Function, Object, Table

_WEIGHTS = ("weight", "bias", "weightO")
_USUAL_KEYS = ("model", "net")
_MOST_SHOWN = 12
_SEARCH_DEPTH = 8


def load(content: bytes) -> Saved:
    top = reader.read(content)
    saved = Saved("Torch7", "ASCII" if reader.is_ascii(content) else "binary", len(content), None)
    models = _models(top)
    usual = [key for key in _USUAL_KEYS if key in models]
    if usual or len(models) == 1:
        key = (usual or list(models))[0]
        saved.model, saved.model_key = _module(models[key], Budget(), 1), key or None
    elif models:
        names = ", ".join(list(models)[:_MOST_SHOWN])
        saved.problem = f"it holds several models ({names}), and none is named model or net"
    else:
        saved.problem = "it holds no model"
    if isinstance(top, Table):
        entries = {_key(key): _summary(value) for key, value in top.items()}
        saved.entries = {key: entries[key] for key in sorted(entries) if key != saved.model_key}
    return saved


def _models(top: Any) -> dict[str, Object]:
    """The layers that plain tables lead to, by their keys."""
    found: dict[str, Object] = {}
    pending, seen = deque([("", top, 0)]), {id(top)}
    while pending:
        path, value, depth = pending.popleft()
        if isinstance(value, Object) and _is_layer(value):
            found[path] = value
        elif isinstance(value, Table) and depth < _SEARCH_DEPTH:
            # A layer under two keys goes by the usual one.
            for key, item in sorted(value.items(), key=lambda pair: pair[0] not in _USUAL_KEYS):
                if isinstance(item, Table | Object) and id(item) not in seen:
                    seen.add(id(item))
                    pending.append((f"{path}.{_key(key)}" if path else _key(key), item, depth + 1))
    return found


def _is_layer(value: Object) -> bool:
    looks_like_one = value.kind.startswith(("nn.", "cudnn.")) or "gradInput" in value.fields
    return looks_like_one and "Criterion" not in value.kind


def _module(value: Any, budget: Budget, depth: int) -> Module:
    budget.spend(depth)
    if not isinstance(value, Object):
        raise Damaged("a container holds something that is not a layer")
    fields = value.fields
    module = Module(_kind(value), fields)
    for name in _WEIGHTS:
        if isinstance(weight := fields.get(name), np.ndarray) and weight.size:
            module.weights[name] = weight
    children = _sequence(fields.get("modules"))
    if module.kind == "gModule":
        children, module.nodes = _graph(fields)
    elif module.kind == "LanguageModel" and isinstance(net := fields.get("net"), Object):
        children = _sequence(net.fields.get("modules"))
    elif not children and isinstance(fields.get("module"), Object):
        children = [fields["module"]]
    elif module.kind == "MapTable" and module.flag("shared", True):
        children = children[:1]  # The rest are clones.
    module.children = [_module(child, budget, depth + 1) for child in children]
    return module


def _kind(value: Object) -> str:
    package, _, name = value.kind.partition(".")
    if name == "LSTM" and (package != "nn" or "weight" not in value.fields):
        return value.kind  # Three packages use the name, and only torch-rnn's is known.
    return name if package in ("nn", "cudnn") else value.kind


def _graph(fields: Table) -> tuple[list[Any], list[Node]]:
    layers: list[Any] = []
    nodes: list[Node] = []
    positions: dict[int, int] = {}
    for node in _sequence(fields.get("forwardnodes")):
        data = node.fields.get("data") if isinstance(node, Object) else None
        if not isinstance(data, Table) or id(data) in positions:
            raise Damaged("a gModule has a node without data of its own")
        parents = _sequence(data.get("mapindex"))
        if not all(id(parent) in positions for parent in parents):
            raise Damaged("a gModule's nodes are not in running order")
        entry = data.get("selectindex")
        if entry is not None and not (isinstance(entry, int) and entry > 0):
            raise Damaged("a gModule's node selects an impossible entry")
        sources = [positions[id(parent)] for parent in parents] if nodes else [GRAPH_INPUT]
        wires = [Wire(source, entry and entry - 1) for source in sources]
        positions[id(data)] = len(nodes)
        nodes.append(Node(len(layers) if "module" in data else None, wires))
        layers += [data["module"]] if "module" in data else []
    return layers, nodes


def _sequence(value: Any) -> list[Any]:
    items = value.sequence() if isinstance(value, Table) else []
    if isinstance(value, Table) and sum(type(key) in (int, float) for key in value) != len(items):
        raise Damaged("a list of layers has a gap")
    return items


def _key(key: Any) -> str:
    return str(key)[:80] if isinstance(key, str | int | float) else "?"


def _summary(value: Any, nested: bool = False) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype.name}{list(value.shape)}"
    if isinstance(value, Object):
        return value.kind[:80]
    if isinstance(value, Function):
        return "function"
    if isinstance(value, str):
        return f'"{value[:60]}{"..." * (len(value) > 60)}"'
    if not isinstance(value, Table):
        return "nil" if value is None else str(value).lower()
    if nested or len(value) > _MOST_SHOWN * 2:
        return f"table of {len(value):,}"
    if len(items := value.sequence()) == len(value):
        return f"{{{', '.join(_summary(item, True) for item in items)}}}"
    pairs = sorted(f"{_key(key)}={_summary(item, True)}" for key, item in value.items())
    return f"{{{', '.join(pairs)}}}"
