"""The ways in which people run an encoder on a CPU. Each gives a function from feeds to states.

A name is `peer, precision`, and after a colon, one of several ways in which that peer can do it.
"""

import logging
import warnings

import ctranslate2
import numpy as np
import onnxruntime
import openvino
import torch
from encoder_sources import ENCODERS, file_of, module_of
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model


def peers_of(name):
    files = _files(name)
    peers = {f"onnxruntime, {kind}": stock(path) for kind, path in files.items()}
    peers |= {
        "OpenVINO, float32": on_openvino(files["float32"], "f32"),
        "OpenVINO, int8": on_openvino(files["int8"], "f32"),
        "CTranslate2, float32": _ctranslate2(name, "float32"),
        "CTranslate2, int8": _ctranslate2(name, "int8"),
        "PyTorch, float32": on_pytorch(module_of(name)),
    }
    with warnings.catch_warnings(action="ignore"):
        peers["PyTorch, int8"] = on_pytorch(torch.ao.quantization.quantize_dynamic(module_of(name)))
    if "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES"):
        peers["OpenVINO, bf16"] = on_openvino(files["float32"], "bf16")
    return peers


def stock(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return lambda feeds: session.run(None, feeds)[0]


def _files(name):
    """As exported and through onnxruntime's optimiser for transformers, and each quantised."""
    source = file_of(name)
    kinds = ("float32", "float32: optimised", "int8", "int8: optimised")
    files = {kind: source.with_name(f"{kind.replace(': ', '-')}.onnx") for kind in kinds}
    if not files[kinds[-1]].exists():
        logging.disable(logging.WARNING)
        optimize_model(str(source), opt_level=0).save_model_to_file(str(files[kinds[1]]))
        for plain, quantised in zip(kinds[:2], kinds[2:], strict=True):
            options = {"per_channel": True, "extra_options": {"DefaultTensorType": 1}}
            quantize_dynamic(files[plain], files[quantised], **options)
    return files


def on_openvino(path, precision):
    options = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": precision}
    request = openvino.Core().compile_model(path, "CPU", options).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True)[0]


def _ctranslate2(name, precision):
    folder = file_of(name).with_name("ctranslate2")
    if not folder.exists():
        ctranslate2.converters.TransformersConverter(ENCODERS[name][0]).convert(str(folder))
    encoder = ctranslate2.Encoder(str(folder), compute_type=precision, intra_threads=1)

    def run(feeds):
        pairs = zip(feeds["input_ids"], feeds["attention_mask"], strict=True)
        rows = [ids[mask > 0].tolist() for ids, mask in pairs]
        return np.array(encoder.forward_batch(rows).last_hidden_state)

    return run


def on_pytorch(module):
    torch.set_num_threads(1)

    @torch.inference_mode()
    def run(feeds):
        return module(**{name: torch.from_numpy(x) for name, x in feeds.items()})[0].numpy()

    return run
