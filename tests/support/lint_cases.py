"""Small repositories, sound and broken, each with the error that lint must give.

`@` in a path or a text stands for a name that is unique to the case, so that one Triton can try them all.
"""

from dataclasses import dataclass

import onnx

from validator.demo.standin import StandIn
from validator.demo.toy_model import compile_graph, toy_onnx

# A model for Triton's real Python backend, so that no stand-in has a say in most verdicts.
ECHO = """\
import triton_python_backend_utils as pb
class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse([]) for _ in requests]
"""
SELF_DESCRIBING = """
    @staticmethod
    def auto_complete_config(config):
        config.set_max_batch_size(8)
        config.add_input({"name": "x", "data_type": "TYPE_FP32", "dims": [64]})
        config.add_output({"name": "y", "data_type": "TYPE_FP32", "dims": [64]})
        return config
"""
PLAN = StandIn().to_plan()
ONNX = toy_onnx()
FLOATS = "data_type: TYPE_FP32 dims: [64]"
START = "kind: CONTROL_SEQUENCE_START int32_false_true: [0, 1]"
DECOUPLED = "model_transaction_policy { decoupled: true }"
FROM_FILE = f'{FLOATS} input_data_file: "x.raw"'
COUNTS = 'batch_input { kind: BATCH_ELEMENT_COUNT target_name: "n" data_type: %s source_input: "%s" }'
SECOND_OUTPUT = f'output [{{ name: "z" {FLOATS} }}]'
DELAY = "default_queue_policy { timeout_action: DELAY default_timeout_microseconds: 5 }"
BARE_MEMBER = {"@_a/config.pbtxt": "instance_group [{ count: 1 }]", "@_a/1/model.onnx": ONNX}
NODES = {
    "unknown operator": ("y = Relux(x)", "onnx-node"),
    "unknown domain": ("y = com.example.Relu(x)", "onnx-node"),
    "input from nowhere": ("y = Add(x, nothing)", "onnx-node"),
    "too few inputs": ("y = Add(x)", "onnx-node"),
    "attribute missing": ("y = Cast(x)", "onnx-node"),
    "mixed types": ("i = Cast<to = 7>(x) y = Add(x, i)", "onnx-node"),
    "cycle": ("h = Relu(y) y = Add(x, h)", "onnx-node"),
    "operator that Microsoft lacks": ("y = com.microsoft.NoSuch(x)", "onnx-node"),
    "too few inputs for Microsoft's": ("y = com.microsoft.BiasGelu(x)", "onnx-node"),
    # ONNX's own checker refuses the next two.
    "unsorted": ("y = Relu(h) h = Relu(x)", None),
    "operator of the runtime's own": ("s = ReduceMean(x) y = SimplifiedLayerNormalization(x, s)", None),
    "operator of Microsoft's": ("y = com.microsoft.Gelu(x)", None),
}


@dataclass(frozen=True)
class Case:
    error: str | None
    files: dict
    """A path that ends in a slash is an empty folder."""


def write_files(root, files, name="m"):
    root.mkdir(parents=True, exist_ok=True)
    for relative, content in files.items():
        path = root / relative.replace("@", name)
        (path if relative.endswith("/") else path.parent).mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            content = content.replace("@staticmethod", "\0").replace("@", name).replace("\0", "@staticmethod").encode()
        if not relative.endswith("/"):
            path.write_bytes(content)
    return root


def config(extra="", head='backend: "python"', limit=8, x=FLOATS, y=FLOATS):
    tensors = f'input [{{ name: "x" {x} }}]\noutput [{{ name: "y" {y} }}]'
    return f"{head}\nmax_batch_size: {limit}\n{tensors}\n{extra}\n"


def python(extra="", folder="@", **parts):
    return {f"{folder}/config.pbtxt": config(extra, **parts), f"{folder}/1/model.py": ECHO}


def engine(extra="", head='platform: "tensorrt_plan"', **parts):
    return {"@/config.pbtxt": config(extra, head, **parts), "@/1/model.plan": PLAN}


def onnx_model(extra="", content=ONNX, **parts):
    text = config(f"instance_group [{{ count: 1 }}] {extra}", 'backend: "onnxruntime"', **parts)
    return {"@/config.pbtxt": text, "@/1/model.onnx": content}


def network(body="y = Relu(x)", ir=9, opset=19, element="float"):
    model = onnx.load_from_string(compile_graph(f"g ({element}[n, 64] x) => ({element}[n, 64] y) {{ {body} }}"))
    model.ir_version, model.opset_import[0].version = ir, opset
    for domain in {node.domain for node in model.graph.node} - {""}:
        model.opset_import.add(domain=domain, version=1)
    return model.SerializeToString()


def text(content):
    return {"@/config.pbtxt": content, "@/1/model.py": ECHO}


def versions(*names, policy=""):
    return {"@/config.pbtxt": config(policy), **{f"@/{name}/model.py": ECHO for name in names}}


def step(source="x", target="y", member="@_a", version="model_version: -1", reads="x", writes="y"):
    maps = f'input_map {{ key: "{reads}" value: "{source}" }} output_map {{ key: "{writes}" value: "{target}" }}'
    return f'step {{ model_name: "{member}" {version} {maps} }}'


def ensemble(*steps, extra="", folder="@", head='platform: "ensemble"', **parts):
    scheduling = f"ensemble_scheduling {{ {' '.join(steps or [step()])} }} {extra}"
    return {f"{folder}/config.pbtxt": config(scheduling, head, **parts), f"{folder}/1/": None}


def member(extra="", **parts):
    return python(extra, "@_a", **parts)


def warmup(size=1, name="x", data=f"{FLOATS} zero_data: true"):
    return f'model_warmup [{{ name: "w" batch_size: {size} inputs {{ key: "{name}" value {{ {data} }} }} }}]'


def sequences(*controls, rest=""):
    inputs = (f'control_input {{ name: "{name}" control {{ {control} }} }}' for name, control in controls)
    return f"sequence_batching {{ {' '.join(inputs)} {rest} }}"


def state(initial):
    return sequences(rest=f'state {{ input_name: "i" output_name: "o" {FLOATS} initial_state {{ {initial} }} }}')


SOUND = {
    "plain": python(),
    "named": python('name: "@"'),
    "engine": engine("dynamic_batching { preferred_batch_size: [4, 8] }"),
    "engine by its file": engine(head=""),
    "engine with profile": engine('instance_group [{ profile: "0" }]', head='backend: "tensorrt"'),
    "engine under another name": {
        "@/config.pbtxt": config('default_model_filename: "a.engine"', 'backend: "tensorrt"'),
        "@/1/a.engine": PLAN,
    },
    "onnx": onnx_model(),
    "onnx in a folder": {"@/config.pbtxt": onnx_model()["@/config.pbtxt"], "@/1/model.onnx/model.onnx": ONNX},
    "onnx at the newest versions": onnx_model(content=network(ir=10, opset=21)),
    "no tensors": text('backend: "python"'),
    "python with a platform of its own": python(head='backend: "python" platform: "mine"'),
    "windows line ends and a latin-1 comment": text(b"# caf\xe9\r\n" + config().replace("\n", "\r\n").encode()),
    "other spellings": text("backend: 'pyt' \"hon\"; max_batch_size: 0x8, input: < name: 'x' data_type: 11 dims: 4 >"),
    "old version without its file": {**versions("2"), "@/1/": None},
    "ignored folders": {**versions("1", "v2", "03"), "@/warmup/": None, "@/notes/": None},
    "policy names an absent version too": versions("1", policy="version_policy { specific { versions: [1, 7] } }"),
    "version zero": versions("0"),
    "labels": {**python(y=f'{FLOATS} label_filename: "l.txt"'), "@/l.txt": "cat\n"},
    "duplicate input": python(f'input [{{ name: "x" {FLOATS} }}]'),
    "reshapes": python(
        x="data_type: TYPE_FP32 dims: [2, 3, -1] reshape { shape: [6, -1, 1] }",
        y="data_type: TYPE_FP32 dims: [1] reshape { shape: [] }",
    ),
    "batcher without batching": python("dynamic_batching {}", limit=0),
    "priorities": python("dynamic_batching { priority_levels: 2 default_priority_level: 2 }"),
    "negative instance count": python("instance_group [{ count: -1 }]"),
    "cache with none on the server": python("response_cache { enable: true }"),
    "batch input": python(COUNTS % ("TYPE_INT32", "x")),
    "warm-up": {**python(warmup(8, data=FROM_FILE)), "@/warmup/x.raw": bytes(300)},
    "warm-up that is skipped": python(warmup(0, name="other")),
    "sequences": python(sequences(("s", START), ("id", "kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_STRING"))),
    "initial state": python(state(f'name: "z" {FLOATS} zero_data: true')),
    "ensemble in two steps": ensemble(step("t", "y"), step("x", "t"), limit=4) | member(),
    "ensemble that does not batch": ensemble(
        limit=0, x="data_type: TYPE_FP32 dims: [-1, 64]", y="data_type: TYPE_FP32 dims: [2, -1]"
    )
    | member(limit=1),
    "member that does not batch": ensemble() | member(limit=0, x="data_type: TYPE_FP32 dims: [-1, 64]"),
    "member with an optional input": ensemble(step(version="model_version: 1"))
    | member(f'input [{{ name: "o" {FLOATS} optional: true }}] {SECOND_OUTPUT}'),
    "nested ensembles": ensemble(step(member="@_b")) | ensemble(folder="@_b") | member(DECOUPLED),
}

BROKEN = {
    "config-syntax": {
        "unclosed": python("dynamic_batching {"),
        "limit twice": python("max_batch_size: 4"),
        "limit in quotes": python(limit='"8"'),
        "limit with a fraction": python(limit="8.0"),
        "limit too large": python(limit=2**31),
        "limit with a plus": python(limit="+8"),
        "limit with an underscore": python(limit="1_0"),
        "missing colon": text('backend "python"'),
        "bare string": text("backend: python"),
        "unknown type": python(x="data_type: TYPE_FLOAT32 dims: [64]"),
        "trailing comma": python(x="data_type: TYPE_FP32 dims: [64,]"),
        "two schedulers": python("dynamic_batching {} sequence_batching {}"),
        "placeholder": python(limit="${limit}"),
        "c++ comment": python("// note"),
        "json": text('{"backend": "python"}'),
        "byte-order mark": text(b"\xef\xbb\xbf" + config().encode()),
        "utf-16": text(config().encode("utf-16")),
        "no-break space": text(config().replace(": 8", ":\xa08").encode()),
    },
    "unknown-field": {
        "misspelt": python("max_batchsize: 4"),
        "nested": python("dynamic_batching { max_queue_delay: 5 }"),
        "later metrics": python("model_metrics {}"),
        "later in-flight limit": ensemble(step(), "max_inflight_requests: 2") | member(),
        "later in-flight limit at its default": ensemble(step(), "max_inflight_requests: 0") | member(),
    },
    "name-mismatch": {"other name": python('name: "other"')},
    "backend": {
        "unknown platform": engine(head='platform: "tensorrt"'),
        "mixed pair": engine(head='platform: "onnxruntime_onnx" backend: "tensorrt"'),
        "platform as backend": engine(head='backend: "tensorrt_plan"'),
        "capitals": engine(head='backend: "TensorRT"'),
        "nothing to go by": {"@/config.pbtxt": config(head=""), "@/1/weights.bin": b"x"},
        "hidden folder sorts first": {**python(head=""), "@/.ipynb_checkpoints/": None},
        "ensemble with a backend": ensemble(head='platform: "ensemble" backend: "python"') | member(),
    },
    "no-version": {
        "none": versions(),
        "file beside the config": {**versions(), "@/model.py": ECHO},
        "v1": versions("v1"),
        "leading zero": versions("01"),
        "policy matches none": versions("1", policy="version_policy { specific { versions: 2 } }"),
        "latest none": versions("1", policy="version_policy { latest {} }"),
        "ensemble": {"@/config.pbtxt": ensemble()["@/config.pbtxt"]} | member(),
    },
    "missing-file": {
        "newest version empty": {**engine(), "@/2/": None},
        "one of all versions empty": {**engine("version_policy { all {} }"), "@/0/": None},
        "date as version": {**engine(), "@/2024-10-01/model.plan": PLAN},
        "plan under another name": {"@/config.pbtxt": engine()["@/config.pbtxt"], "@/1/model.engine": PLAN},
        "labels": python(y=f'{FLOATS} label_filename: "l.txt"'),
    },
    "bad-model-file": {
        "onnx cut short": onnx_model(content=ONNX[:500]),
        "onnx empty": onnx_model(content=b""),
        "lfs pointer": onnx_model(content=b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"),
    },
    "onnx-version": {"ir": onnx_model(content=network(ir=11))},
    "onnx-node": {"operator of a later opset": onnx_model(content=network("y = Gelu(x)"))},
    "tensor": {
        "optional on an engine": engine(x=f"{FLOATS} optional: true"),
        "no name": python(f"input [{{ {FLOATS} }}]"),
        "no type": python(x="dims: [64]"),
        "no dims": python(y="data_type: TYPE_FP32"),
        "zero": python(x="data_type: TYPE_FP32 dims: [0]"),
        "minus two": python(x="data_type: TYPE_FP32 dims: [-2]"),
        "reshape size": python(x=f"{FLOATS} reshape {{ shape: [8, 9] }}"),
        "reshape across a variable": python(x="data_type: TYPE_FP32 dims: [2, -1, 3] reshape { shape: [6, -1] }"),
        "empty reshape without batching": python(limit=0, x="data_type: TYPE_FP32 dims: [1] reshape { shape: [] }"),
        "image format": python(x=f"{FLOATS} format: FORMAT_NCHW"),
        "shape tensor": python(x=f"{FLOATS} is_shape_tensor: true"),
        "non-linear format": engine(x=f"{FLOATS} is_non_linear_format_io: true"),
        "batch input type": python(COUNTS % ("TYPE_INT64", "x")),
        "batch input source": python(COUNTS % ("TYPE_INT32", "other")),
        "batch output target": python('batch_output { target_name: "other" source_input: "x" }'),
    },
    "batch-size": {
        "negative": python(limit=-1),
        "preferred above": python("dynamic_batching { preferred_batch_size: [4, 16] }"),
        "preferred zero": python("dynamic_batching { preferred_batch_size: 0 }"),
        "preferred with no limit": engine("dynamic_batching { preferred_batch_size: 4 }", limit=0),
        "oldest preferred above": python(sequences(rest="oldest { preferred_batch_size: 9 }")),
        "graph above": engine("optimization { cuda { graphs: true graph_spec { batch_size: 16 } } }"),
    },
    "scheduler": {
        "no default priority": python("dynamic_batching { priority_levels: 2 }"),
        "policy for no level": python(
            "dynamic_batching { priority_levels: 2 default_priority_level: 1 priority_queue_policy { key: 3 } }"
        ),
        "order and priorities": python(
            "dynamic_batching { preserve_ordering: true priority_levels: 2 default_priority_level: 1 }"
        ),
        "order and delay": python(f"dynamic_batching {{ preserve_ordering: true {DELAY} }}"),
        "cached sequences": python(sequences() + " response_cache { enable: true }"),
        "cached stream": python(DECOUPLED + " response_cache { enable: true }"),
        "control twice": python(sequences(("a", START), ("b", START))),
        "control unnamed": python(sequences(("", START))),
        "control without values": python(sequences(("a", "kind: CONTROL_SEQUENCE_END"))),
        "float id": python(sequences(("a", "kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_FP32"))),
        "slot utilization": python(sequences(rest="direct { minimum_slot_utilization: 2 }")),
        "initial state shape": python(state('name: "z" data_type: TYPE_FP32 dims: [3] zero_data: true')),
        "initial state file": python(state(f'name: "z" {FLOATS} data_file: "absent"')),
    },
    "instance-group": {
        "cpu with gpus": python("instance_group [{ kind: KIND_CPU gpus: 0 }]"),
        "profile off tensorrt": python('instance_group [{ profile: "0" }]'),
        "profile by name": engine('instance_group [{ profile: "large" }]'),
    },
    "warmup": {
        "above the limit": python(warmup(9)),
        "batch without batching": python(warmup(2), limit=0),
        "other input": python(warmup(name="other")),
        "other type": python(warmup(data="data_type: TYPE_INT32 dims: [64] zero_data: true")),
        "other shape": python(warmup(data="data_type: TYPE_FP32 dims: [1, 64] zero_data: true")),
        "variable shape": python(warmup(data="data_type: TYPE_FP32 dims: [-1] zero_data: true")),
        "no data": python(warmup(data=FLOATS)),
        "file missing": python(warmup(data=FROM_FILE)),
        "file short": {**python(warmup(data=FROM_FILE)), "@/warmup/x.raw": bytes(255)},
    },
    "ensemble-graph": {
        "no scheduling": {"@/config.pbtxt": config(head='platform: "ensemble"'), "@/1/": None},
        "no step": ensemble(" "),
        "instance group": ensemble(extra="instance_group [{ count: 1 }]") | member(),
        "empty optimization": ensemble(extra="optimization {}") | member(),
        "unused input": ensemble(extra=f'input [{{ name: "z" {FLOATS} }}]') | member(),
        "unwritten output": ensemble(extra=SECOND_OUTPUT) | member(),
        "written twice": ensemble(step(), step()) | member(),
        "dead end": ensemble(step(), step("x", "t")) | member(),
        "misspelt tensor": ensemble(step("x", "t"), step("u", "y")) | member(),
        "loop": ensemble(step(), step("t", "u"), step("u", "t")) | member(),
        "two streams": ensemble(step(), step("x", "z"), extra=SECOND_OUTPUT) | member(DECOUPLED),
    },
    "ensemble-member": {
        "absent": ensemble(),
        "version not served": ensemble(step(version="model_version: 2")) | member(),
        "version left out": ensemble(step(version="")) | member(),
        "itself": ensemble(step(member="@")),
        "each other": ensemble(step(member="@_b")) | ensemble(step(member="@"), folder="@_b"),
    },
    "ensemble-batch-size": {"capped member": ensemble() | member(limit=1)},
    "ensemble-tensor": {
        "no such input": ensemble(step(reads="other")) | member(),
        "no such output": ensemble(step(writes="other")) | member(),
        "unmapped input": ensemble() | member(f'input [{{ name: "o" {FLOATS} }}]'),
        "type": ensemble() | member(x="data_type: TYPE_FP16 dims: [64]"),
        "shape": ensemble() | member(y="data_type: TYPE_FP32 dims: [32]"),
        "missing batch axis": ensemble(x="data_type: TYPE_FP32 dims: [1, 64]") | member(),
    },
}

CASES = {f"sound: {name}": Case(None, files) for name, files in SOUND.items()} | {
    f"{code}: {name}": Case(code, files) for code, cases in BROKEN.items() for name, files in cases.items()
}

# What only an ordinary start shows: folders that no load call names, and configs that the backend completes.
WHOLE_REPOSITORIES = {
    "files at the root": Case(None, {**python(), "README.md": "notes", ".gitignore": "", "config.pbtxt": "junk"}),
    "config is a folder": Case("unreadable", {"@/config.pbtxt/": None, "@/1/model.py": ECHO}),
    "no config": Case(None, {"@/1/model.py": ECHO + SELF_DESCRIBING}),
    "member that describes itself": Case(
        None, ensemble() | {"@_a/config.pbtxt": "", "@_a/1/model.py": ECHO + SELF_DESCRIBING}
    ),
    "git folder": Case("stray-folder", {".git/refs/": None}),
    "empty folder": Case("stray-folder", {"backup/": None}),
    "copy of a named model": Case("name-mismatch", python('name: "@"', "@.old")),
}

# Each starts ONNX Runtime in Triton, and most in lint too, so only the slow tests try them.
COSTLY = {
    "ensemble above the default limit": Case("ensemble-batch-size", ensemble(limit=5) | BARE_MEMBER),
    "ensemble at the default limit": Case(None, ensemble(limit=4) | BARE_MEMBER),
    "opset too new": Case("onnx-version", onnx_model(content=network(opset=22))),
    **{f"node: {name}": Case(code, onnx_model(content=network(body))) for name, (body, code) in NODES.items()},
}


def plan(*version):
    return b"ftrt" + bytes(20) + bytes(version) + bytes(2000)
