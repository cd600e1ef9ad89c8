"""The kinds of file in which encoders are published, each made from a float32 one."""

import logging
import tempfile
import warnings
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from onnxseq.analysis.cases import Cases
from onnxseq.model.opset import at_our_opset
from onnxseq.model.protos import copied, opsets_of

_USUAL_ACTIVATIONS = {"QDQ": "QInt8", "QOperator": "QUInt8"}


@contextmanager
def _files(model):
    """onnxruntime's tools read one file and write another, and say much on the way."""
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            onnx.save(model, source := Path(folder) / "source.onnx")
            yield source, Path(folder) / "result.onnx"
    finally:
        logging.disable(logging.NOTSET)


def optimum(model, level):
    """With the settings of Optimum's `AutoOptimizationConfig`. O4 is for a GPU."""
    from onnxruntime.transformers import fusion_options, optimizer

    options = fusion_options.FusionOptions("bert")
    options.enable_gelu_approximation = level >= 3
    options.enable_embed_layer_norm = False
    with _files(model) as (source, path):
        result = optimizer.optimize_model(
            str(source),
            optimization_options=options,
            opt_level=1 if level in (1, 4) else 2,
            only_onnxruntime=level == 1,
        )
        if level == 4:
            result.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
        result.save_model_to_file(str(path))
        return onnx.load(path)


def fused_embedding(model):
    """onnxruntime's own defaults, which also make `EmbedLayerNormalization` where they can."""
    from onnxruntime.transformers import optimizer

    with _files(model) as (source, path):
        result = optimizer.optimize_model(str(source), opt_level=0)
        result.save_model_to_file(str(path))
        return onnx.load(path)


def float16(model, keep_io_types=True):
    from onnxruntime.transformers.onnx_model import OnnxModel

    result = OnnxModel(copied(model))
    with _files(model):
        result.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=keep_io_types)
    result.topological_sort()
    return result.model


def narrow_weights(model, dtype):
    """Stored in half the bytes, and cast to float32 in the graph."""
    model, casts = copied(_from_opset_13(model)), []
    for tensor in model.graph.initializer:
        if tensor.data_type == TensorProto.FLOAT and len(tensor.dims) == 2:
            name, stored = tensor.name, f"{tensor.name}.stored"
            array = onnx.numpy_helper.to_array(tensor).astype(
                helper.tensor_dtype_to_np_dtype(dtype)
            )
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, stored))
            casts.append(helper.make_node("Cast", [stored], [name], to=TensorProto.FLOAT))
    return _starting_with(model, casts)


def dynamic(model, weights):
    from onnxruntime import quantization

    with _files(model) as (source, result):
        quantization.quantize_dynamic(
            source,
            result,
            weight_type=quantization.QuantType[weights],
            reduce_range=True,  # AVX2 would saturate.
            extra_options={"DefaultTensorType": TensorProto.FLOAT, "EnableSubgraph": True},
        )
        return onnx.load(result)


def dynamic_scores(model):
    """The products of two activations are integers too."""
    from onnxruntime import quantization

    with _files(model) as (source, result):
        options = {"MatMulConstBOnly": False}
        quantization.quantize_dynamic(source, result, reduce_range=True, extra_options=options)
        return onnx.load(result)


def static(model, form, op_types=("MatMul", "Gemm"), activations=None):
    from onnxruntime import quantization

    model = _from_opset_13(model) if form == "QDQ" else model
    batches = (Cases(model).batch([9, 4, 6], seed) for seed in range(4))

    class Samples(quantization.CalibrationDataReader):
        def get_next(self):
            return next(batches, None)

    with _files(model) as (source, result):
        quantization.quantize_static(
            source,
            result,
            Samples(),
            quantization.QuantFormat[form],
            op_types and list(op_types),
            per_channel=form == "QDQ",
            reduce_range=True,
            activation_type=quantization.QuantType[activations or _USUAL_ACTIVATIONS[form]],
        )
        return onnx.load(result)


def four_bits(model, op_types=("MatMul",)):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    with _files(model):
        quantiser = MatMulNBitsQuantizer(
            copied(model), block_size=16, op_types_to_quantize=op_types
        )
        quantiser.process()
    quantiser.model.topological_sort()
    return quantiser.model.model


def bnb4(model):
    from onnxruntime.quantization.matmul_bnb4_quantizer import MatMulBnb4Quantizer

    with _files(model):
        quantiser = MatMulBnb4Quantizer(copied(model), MatMulBnb4Quantizer.NF4, 16)
        quantiser.process()
    quantiser.model.topological_sort()
    return quantiser.model.model


def int32_inputs(model):
    model, casts = copied(model), []
    for x in model.graph.input:
        if x.type.tensor_type.elem_type == TensorProto.INT64:
            x.type.tensor_type.elem_type, wide = TensorProto.INT32, f"{x.name}.int64"
            for node in model.graph.node:
                node.input[:] = [wide if name == x.name else name for name in node.input]
            casts.append(helper.make_node("Cast", [x.name], [wide], to=TensorProto.INT64))
    return _starting_with(model, casts)


def constant_nodes(model):
    model = copied(model)
    nodes = [helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer]
    del model.graph.initializer[:]
    return _starting_with(model, nodes)


def _from_opset_13(model):
    """It brought bfloat16, and a scale for each channel."""
    return at_our_opset(model) if opsets_of(model)[""] < 13 else model


def _starting_with(model, nodes):
    nodes = [*nodes, *model.graph.node]
    del model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


KINDS = {
    "float32": copied,
    **{f"O{level}": partial(optimum, level=level) for level in (1, 2, 3, 4)},
    "fused embedding": fused_embedding,
    "float16": float16,
    "float16 outputs": partial(float16, keep_io_types=False),
    "bfloat16 weights": partial(narrow_weights, dtype=TensorProto.BFLOAT16),
    "dynamic int8": partial(dynamic, weights="QInt8"),
    "dynamic uint8": partial(dynamic, weights="QUInt8"),
    "dynamic int8, scores too": dynamic_scores,
    "O2, dynamic int8": lambda model: dynamic(optimum(model, 2), "QInt8"),
    "QDQ": partial(static, form="QDQ"),
    "QDQ, every operator": partial(static, form="QDQ", op_types=None),
    "QLinear": partial(static, form="QOperator"),
    "QLinear, int8 activations": partial(static, form="QOperator", activations="QInt8"),
    "QLinear, every operator": partial(static, form="QOperator", op_types=None),
    "MatMulNBits": four_bits,
    "MatMulNBits, tables too": lambda model: four_bits(at_our_opset(model), ("MatMul", "Gather")),
    "MatMulNBits, float16": lambda model: float16(four_bits(model)),
    "MatMulBnb4": bnb4,
    "int32 inputs": int32_inputs,
    "Constant nodes": constant_nodes,
}
