"""How many rows each product with weights really gets, going by onnxruntime's profiler."""

import json
import math
import tempfile
from pathlib import Path

import onnxruntime

import onnxseq

_PRODUCTS = ("MatMul", "Gemm", "Dense", "FeedForward", "Projections")


def product_rows(model, feeds):
    """Of each that runs, in a branch too. A product of two activations has four axes."""
    options = onnxseq.register(onnxruntime.SessionOptions())
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    with tempfile.TemporaryDirectory() as folder:
        options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
        session = onnxruntime.InferenceSession(model.SerializeToString(), options)
        session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    rows = []
    for node in (event["args"] for event in events if event["cat"] == "Node"):
        shapes = [shape for x in node["input_type_shape"] for shape in x.values()]
        projects = node["op_name"].endswith("Attention") and len(shapes[0]) == len(shapes[1]) + 1
        if (projects or any(name in node["op_name"] for name in _PRODUCTS)) and len(shapes[0]) < 4:
            rows.append(math.prod(shapes[0][:-1]))
    return rows
