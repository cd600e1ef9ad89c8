"""What a model's nodes really get, going by onnxruntime's profiler."""

import json
import math
import tempfile
from pathlib import Path

import onnxruntime

import onnxseq

_PRODUCTS = ("MatMul", "Gemm", "Dense", "FeedForward", "Projections")


def nodes_run(model, feeds):
    """The operator and the shapes of the inputs of each node that runs, in a branch too."""
    options = onnxseq.register(onnxruntime.SessionOptions())
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    return [
        (node["op_name"], [shape for x in node["input_type_shape"] for shape in x.values()])
        for node in (event["args"] for event in events if event["cat"] == "Node")
    ]


def rows_of(nodes):
    """Of each product with weights. A product of two activations has four axes."""
    rows = []
    for name, shapes in nodes:
        projects = name.endswith("Attention") and len(shapes[0]) == len(shapes[1]) + 1
        if (projects or any(product in name for product in _PRODUCTS)) and len(shapes[0]) < 4:
            rows.append(math.prod(shapes[0][:-1]))
    return rows


def product_rows(model, feeds):
    return rows_of(nodes_run(model, feeds))


def squares_of(nodes, *steps):
    """The operators that get a tensor with two axes of those sizes."""
    return [name for name, shapes in nodes if any(sum(n in steps for n in s) > 1 for s in shapes)]
