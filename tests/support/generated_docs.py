"""The docs pages that derive from the code. `make docs` writes them, and a test holds them."""

import dataclasses
import inspect
from itertools import groupby

from onnxseq.autodiff.fused import FUSED
from onnxseq.autodiff.prepare import EXPANDED
from onnxseq.autodiff.registry import CONSTANT, RULES
from onnxseq.graph.definition import definitions, is_built_in
from onnxseq.runtime.backends import native
from support.operator_examples import COMPUTING, DECODING, MOVING

OPERATORS_INTRO = """\
# Operators

Generated from the definitions by `make docs`. Every domain is at version 1. Axes and indices count
from 0, and negative ones from the end. `lengths`, `rows` and `offsets` are `int64[batch]`. An input
marked `?` is optional. Every operator has a numpy reference, an onnxruntime-extensions kernel and a
portable body.
"""

COVERAGE_INTRO = """\
# Gradient rules

Generated from the registry by `make docs`. [Training](training.md#what-has-no-gradient) lists the
exceptions.

"""


def describe_operator(definition):
    attributes = [
        f"`{field.name}`" + ("" if field.default is dataclasses.MISSING else f" = {field.default}")
        for field in dataclasses.fields(definition)
    ]
    inputs = [
        f"`{name}`" + "?" * (name not in definition.required_inputs) for name in definition.inputs
    ]
    has_kernel = (definition.domain, definition.__name__) in native.kernels().operators
    lines = [
        f"### {definition.__name__}\n",
        inspect.cleandoc(definition.__doc__) + "\n",
        f"- Inputs: {', '.join(inputs)}",
        f"- Attributes: {', '.join(attributes) or 'none'}",
        f"- Types: {', '.join(definition.dtypes)}",
        f"- Native kernel: {'yes' if has_kernel else 'no'}\n",
    ]
    for operator, given, outputs in MOVING + COMPUTING + DECODING:
        if type(operator) is definition:
            lines += [
                "```text",
                repr(operator),
                *(f"  {name} = {value}" for name, value in given.items()),
            ]
            lines += [*(f"  -> {output}" for output in outputs), "```\n"]
    return lines


def operators_page():
    lines = [OPERATORS_INTRO]
    ours = sorted(filter(is_built_in, definitions()), key=lambda d: d.domain)
    for domain, members in groupby(ours, key=lambda d: d.domain):
        lines.append(f"## {domain}\n")
        lines += [line for definition in members for line in describe_operator(definition)]
    return "\n".join(lines)


def coverage_page():
    families = {}
    for name, rule in RULES.items():
        families.setdefault(
            rule.function.__module__.rpartition(".")[2].capitalize().replace("_", " "), []
        ).append(name)
    ours = [d for d in definitions() if is_built_in(d) and (hasattr(d, "vjp") or d.trains_by_body)]
    families["Through ONNX's own definition"] = EXPANDED
    families["As a Loop"] = ["Scan"]
    families["onnxruntime's, spelled out"] = [name.rpartition(":")[2] for name in FUSED]
    families["Constant, so nothing flows back"] = CONSTANT
    families["onnxseq"] = [definition.__name__ for definition in ours]
    rows = [f"| {family} | {', '.join(sorted(names))} |" for family, names in families.items()]
    return COVERAGE_INTRO + "\n".join(["| Family | Operators |", "|---|---|", *rows, ""])


PAGES = {"docs/operators.md": operators_page, "docs/gradient-rules.md": coverage_page}

if __name__ == "__main__":
    from pathlib import Path

    for name, page in PAGES.items():
        (Path(__file__).parents[2] / name).write_text(page())
