"""Trained networks from the Hugging Face hub as fp32 ONNX graphs, and the same graphs in fp16."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from validator.demo.toy_model import compile_graph
from validator.repository.onnx_file import graph_signature

_FP16_MAX = float(np.finfo(np.float16).max)


def download(repository, file):
    hub = pytest.importorskip("huggingface_hub")
    try:
        return hub.hf_hub_download(repository, file)
    except OSError as error:
        pytest.skip(f"cannot download {repository}: {error}")


def minilm():
    return onnx.load(download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).SerializeToString()


def resnet18():
    """The hub has only its weights, and the graph is short enough to spare a dependency on PyTorch."""
    weights = pytest.importorskip("safetensors.numpy").load_file(download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = {name.replace(".", "_"): values for name, values in weights.items() if values.dtype == np.float32}
    lines = []

    def node(operator, *inputs):
        lines.append(f"t{len(lines)} = {operator}({', '.join(inputs)})")
        return f"t{len(lines) - 1}"

    def convolve(x, kernel, norm, stride=1):
        pads = [weights[f"{kernel}_weight"].shape[-1] // 2] * 4
        x = node(f"Conv<strides={[stride] * 2}, pads={pads}>", x, f"{kernel}_weight")
        return node(
            "BatchNormalization", x, *(f"{norm}_{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        )

    x = node("Relu", convolve("pixels", "conv1", "bn1", stride=2))
    x = node("MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>", x)
    for block in (f"layer{layer}_{number}" for layer in range(1, 5) for number in range(2)):
        shrinks = f"{block}_downsample_0_weight" in weights
        shortcut = convolve(x, f"{block}_downsample_0", f"{block}_downsample_1", stride=2) if shrinks else x
        x = node("Relu", convolve(x, f"{block}_conv1", f"{block}_bn1", stride=2 if shrinks else 1))
        x = node("Relu", node("Add", convolve(x, f"{block}_conv2", f"{block}_bn2"), shortcut))
    x = node("Flatten", node("GlobalAveragePool", x))
    lines.append(f"logits = Gemm<transB=1>({x}, fc_weight, fc_bias)")
    body = "\n".join(lines)
    return compile_graph(f"resnet18 (float[n, 3, 224, 224] pixels) => (float[n, 1000] logits) {{ {body} }}", **weights)


def in_fp16(graph):
    """Rounds every weight and every operator's result to fp16; sums within an operator stay fp32, as on tensor cores.

    A graph that is merely typed fp16 would show less: on a CPU, ONNX Runtime runs chains of such operators in fp32.
    """
    model = onnx.shape_inference.infer_shapes(onnx.load_from_string(graph))
    constants = [attribute.t for node in model.graph.node for attribute in node.attribute if attribute.HasField("t")]
    for tensor in (*model.graph.initializer, *constants):
        if tensor.data_type == TensorProto.FLOAT:
            rounded = np.clip(numpy_helper.to_array(tensor), -_FP16_MAX, _FP16_MAX).astype(np.float16)
            tensor.CopyFrom(numpy_helper.from_array(rounded.astype(np.float32), tensor.name))
    values = (*model.graph.value_info, *model.graph.output)
    floats = {value.name for value in values if value.type.tensor_type.elem_type == TensorProto.FLOAT}
    nodes = []
    for node in model.graph.node:
        nodes.append(node)
        if node.op_type != "Constant" and (name := node.output[0]) in floats:
            node.output[0] = f"{name}/wide"
            nodes.append(helper.make_node("Cast", [f"{name}/wide"], [f"{name}/half"], to=TensorProto.FLOAT16))
            nodes.append(helper.make_node("Cast", [f"{name}/half"], [name], to=TensorProto.FLOAT))
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(nodes)
    return model.SerializeToString()


def in_int8(graph, folder):
    """Quantised by ONNX Runtime with one scale a tensor, calibrated on a few random inputs."""
    from onnxruntime.quantization import CalibrationDataReader, quantize_static

    def draw(spec, rng):
        if spec.dtype == np.float32:
            return rng.standard_normal((1, *spec.shape[1:]), np.float32)
        return (
            rng.integers(1000, 20000, (1, 64))
            if spec.name == "input_ids"
            else np.full((1, 64), "mask" in spec.name, int)
        )

    class Inputs(CalibrationDataReader):
        seeds = iter(range(8))

        def get_next(self):
            if (seed := next(self.seeds, None)) is None:
                return None
            return {spec.name: draw(spec, np.random.default_rng(seed)) for spec in graph_signature(model.graph).inputs}

    model = onnx.load_from_string(graph)
    products = ["Conv", "Gemm", "MatMul"]
    # As for TensorRT. Were their results quantised too, MiniLM would be 65% off, which is no sound engine.
    only_operands = {"OpTypesToExcludeOutputQuantization": products}
    quantize_static(model, folder / "int8.onnx", Inputs(), op_types_to_quantize=products, extra_options=only_operands)
    return (folder / "int8.onnx").read_bytes()
