"""Small networks with the kinds of inputs and outputs that real ones have, and the folders that serve them."""

import json

import numpy as np

from tests.support.in_process import served_signature
from validator.core.tensors import TRITON_NAMES
from validator.demo.toy_model import compile_graph, write_model

SEQUENCE = compile_graph("g (float[n, length] x) => (float[n, length] y) { y = Tanh(x) }")
LOGARITHM = compile_graph("g (float[n, 64] x) => (float[n, 64] y) { y = Log(x) }")
RANDOM = compile_graph("g (float[n, 64] x) => (float[n, 64] y) { y = RandomNormalLike(x) }")
MIXES_ROWS = compile_graph("g (float[n, 64] x) => (float[n, 64] y) { y = Softmax<axis=0>(x) }")
MASKED = compile_graph(
    "g (float[n, 64] x) => (float[n, 64] y) { y = Add(x, mask) }",
    mask=np.where(np.arange(64) % 2, -np.inf, 0).astype(np.float32),
)


def weights(*shape, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) / np.sqrt(shape[0])).astype(np.float32)


def integers(*values):
    return np.array(values, np.int64)


def scalar(value):
    return np.array(value, np.float32)


WIDE = compile_graph("g (float[n, 64] x) => (float[n, 65536] y) { y = Tile(x, times) }", times=integers(1, 1024))
MAJOR_AND_MINOR = compile_graph(
    """g (float[n, 64] x) => (float[n, 4096] major, float[n, 4] minor) { major = MatMul(x, a)
    minor = MatMul(x, b) }""",
    a=1000 * weights(64, 4096),
    b=1e-6 * weights(64, 4),
)
ONE_NUMBER = compile_graph("g (float[n, 64] x) => (float[n, 1] y) { y = MatMul(x, w) }", w=weights(64, 1))
SCORE_NEAR_MINUS_EIGHT = compile_graph(
    "g (float[n, 64] x) => (float[n, 1] y) { y = Gemm<alpha=0.35>(x, w, offset) }",
    w=weights(64, 1),
    offset=scalar([-8]),
)
CONSTANT = compile_graph("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=0 * weights(64, 64))
TEXT = compile_graph(
    """g (int64[n, length] input_ids, int64[n, length] attention_mask, int64[n, length] token_type_ids)
    => (float[n, length, 16] y) {
        words = Gather(vocabulary, input_ids)
        types = Gather(segments, token_type_ids)
        both = Add(words, types)
        mask = Cast<to=1>(attention_mask)
        column = Unsqueeze(mask, last)
        y = Div(both, column) }""",
    vocabulary=weights(20, 16),
    segments=weights(2, 16),
    last=integers(2),
)


def _rounded(level):
    """Nodes from x to `noisy`. The noise is simulated and differs with the batch size, like another kernel's."""
    nodes = """shape = Shape<end=1>(x)
        size = Cast<to=1>(shape)
        scaled = Mul(x, big)
        phase = Mul(scaled, size)
        wave = Sin(phase)
        noise = Mul(wave, level)
        noisy = Add(x, noise)"""
    return nodes, {"big": scalar(997), "level": scalar(level)}


def class_map(noise=0.0):
    nodes, constants = _rounded(noise)
    return compile_graph(
        f"""g (float[n, 64] x) => (int64[n, 512] classes, bool[n, 64] positive) {{ {nodes}
        flat = MatMul(noisy, w)
        scores = Reshape(flat, grid)
        classes = ArgMax<axis=1, keepdims=0>(scores)
        positive = Greater(noisy, zero) }}""",
        w=weights(64, 8 * 512),
        grid=integers(0, 8, 512),
        zero=scalar(0),
        **constants,
    )


def top_k(noise=0.0):
    nodes, constants = _rounded(noise)
    return compile_graph(
        f"""g (float[n, 64] x) => (float[n, 5] values, int64[n, 5] indices) {{ {nodes}
        scores = MatMul(noisy, w)
        values, indices = TopK(scores, k) }}""",
        w=weights(64, 1000),
        k=integers(5),
        **constants,
    )


def top_ten_per_frame(noise=0.0):
    nodes, constants = _rounded(noise)
    return compile_graph(
        f"""g (float[n, 64] x) => (int64[n, 20, 10] ids) {{ {nodes}
        flat = MatMul(noisy, w)
        scores = Reshape(flat, frames)
        best, ids = TopK(scores, k) }}""",
        w=weights(64, 20 * 2000),
        frames=integers(0, 20, 2000),
        k=integers(10),
        **constants,
    )


def feature_map(vectorised=False):
    """TensorRT's CHW4 keeps four channels side by side, and Triton returns those bytes under the plain shape."""
    return compile_graph(
        f"""g (float[n, 64] x) => (float[n, 8, 4, 4] features, float[n, 64] y) {{ y = Tanh(x)
        flat = MatMul(x, w)
        groups = Reshape(flat, grouped)
        ordered = Transpose<perm={[0, 1, 3, 2] if vectorised else [0, 1, 2, 3]}>(groups)
        features = Reshape(ordered, plain) }}""",
        w=weights(64, 128),
        grouped=integers(0, 2, 4, 16),
        plain=integers(0, 8, 4, 4),
    )


def detector(noise=0.0, threshold=0.5, names=("num_dets", "det_boxes", "det_scores"), later_keep_one_in=1):
    """Scores come in equal pairs, which any noise puts in another order. Slots past the count hold anything."""
    nodes, constants = _rounded(noise)
    count, boxes, scores = names
    return compile_graph(
        f"""g (float[n, 64] x) => (int32[n, 1] {count}, float[n, 32, 4] {boxes}, float[n, 32] {scores}) {{ {nodes}
        logits = MatMul(noisy, paired)
        all_scores = Sigmoid(logits)
        best, order = TopK(all_scores, k)
        found = Greater(best, threshold)
        ones = Cast<to=6>(found)
        total = ReduceSum(ones, axis)
        each = GreaterOrEqual(total, total)
        steps = Cast<to=6>(each)
        row = CumSum<exclusive=1>(steps, first)
        is_later = Cast<to=9>(row)
        fewer = Div(total, divisor)
        {count} = Where(is_later, fewer, total)
        junk = MatMul(wave, junk_weights)
        {scores} = Where(found, best, junk)
        real_boxes = Gather(anchors, order)
        found_column = Unsqueeze(found, last)
        junk_column = Unsqueeze(junk, last)
        {boxes} = Where(found_column, real_boxes, junk_column) }}""",
        paired=np.repeat(weights(64, 16), 2, axis=1) + 1e-4 * weights(64, 32, seed=1),
        junk_weights=weights(64, 32, seed=2),
        anchors=np.random.default_rng(0).uniform(0, 640, (32, 4)).astype(np.float32),
        k=integers(32),
        threshold=scalar(threshold),
        axis=integers(1),
        first=integers(0),
        divisor=np.array(later_keep_one_in, np.int32),
        last=integers(2),
        **constants,
    )


def config_for(graph, limit=8, extra="dynamic_batching {}", instances=1, platform="tensorrt_plan"):
    signature = served_signature(graph, limit)
    lines = [f'platform: "{platform}"', f"max_batch_size: {limit}"]
    for kind, specs in (("input", signature.inputs), ("output", signature.outputs)):
        lines += [
            f"{kind} {{ name: {json.dumps(spec.name)} data_type: TYPE_{TRITON_NAMES[spec.dtype]} "
            f"dims: {list(spec.shape)} }}"
            for spec in specs
        ]
    return "\n".join([*lines, f"instance_group {{ kind: KIND_CPU count: {instances} }}", extra if limit else "", ""])


def write_served(repository, name, standin, truth=None, reference=True, version=1, **config):
    """`truth` is the reference's graph where the stand-in's own has simulated rounding."""
    folder = write_model(repository, name, standin, config_for(standin.onnx, **config), version, reference)
    if truth:
        (folder / str(version) / "model.onnx").write_bytes(truth)
    return folder


def write_shadow(repository, name, graph, version=1, extra="", limit=8):
    (repository / name / str(version)).mkdir(parents=True, exist_ok=True)
    (repository / name / str(version) / "model.onnx").write_bytes(graph)
    (repository / name / "config.pbtxt").write_text(config_for(graph, limit, extra, platform="onnxruntime_onnx"))


def accelerated(**parameters):
    listed = " ".join(f'parameters {{ key: "{key}" value: "{value}" }}' for key, value in parameters.items())
    return f'optimization {{ execution_accelerators {{ gpu_execution_accelerator {{ name: "tensorrt" {listed} }} }} }}'
