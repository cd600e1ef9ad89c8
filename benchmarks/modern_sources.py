"""Today's embedders at their real sizes, with random weights, as ONNX files."""

import shutil
import sys
import warnings
from pathlib import Path

from encoder_sources import WORK

sys.path.append(str(Path(__file__).parent.parent / "tests"))

# name: the architecture in the tests, its published settings, and the weights that a token meets
MODELS = {
    "ModernBERT-base": (
        "ModernBERT",
        {
            "vocab_size": 50368,
            "hidden_size": 768,
            "num_hidden_layers": 22,
            "num_attention_heads": 12,
            "intermediate_size": 1152,
            "local_attention": 128,
        },
        22 * 768 * (4 * 768 + 3 * 1152),
    ),
    "DeBERTa-v3-small": (
        "DeBERTa-v3",
        {
            "vocab_size": 128100,
            "hidden_size": 768,
            "num_hidden_layers": 6,
            "num_attention_heads": 12,
            "intermediate_size": 3072,
            "position_buckets": 256,
        },
        6 * 768 * (4 * 768 + 2 * 3072),
    ),
    "Qwen3-0.6B": (
        "Qwen3 embedder",
        {
            "vocab_size": 151669,
            "hidden_size": 1024,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
            "head_dim": 128,
            "intermediate_size": 3072,
        },
        27 * 1024 * (3 * 2048 + 3 * 3072),  # Most of its last layer runs for one token.
    ),
}


def module_of(name, attention="eager"):
    from support import architectures

    architecture, settings, _ = MODELS[name]
    return architectures.module_of(architecture, attention, initializer_range=0.02, **settings)


def pads_on_the_left(name):
    return name.startswith("Qwen")


def file_of(name):
    """Kept between runs. onnxruntime is quicker on eager attention than on the export of sdpa."""
    import onnx_ir as ir
    import torch

    path = WORK / name / "float32.onnx"
    if path.exists():
        return path
    module, loose = module_of(name), path.with_name("exported") / "model.onnx"
    axes = {port: {0: "batch", 1: "steps"} for port in (*module.inputs, "y")}
    axes["y"] = {0: "batch"} if pads_on_the_left(name) else axes["y"]
    mask = torch.tensor([[1, 1, 1], [1, 1, 0]])
    loose.parent.mkdir(parents=True, exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        options = {"input_names": [*module.inputs], "output_names": ["y"], "dynamic_axes": axes}
        torch.onnx.export(
            module, (5 * mask, mask), str(loose), dynamo=False, opset_version=17, **options
        )
    ir.save(ir.load(loose), path, external_data="float32.data")
    shutil.rmtree(loose.parent)
    return path
