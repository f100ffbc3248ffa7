"""What a repeat check costs in `serve`, on engines of everyday size. It prints the times and asserts none."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.sidecar import Sidecar
from validator.demo.examples import LOCAL_TRITON_ARGUMENTS
from validator.engines.facts import BuildOptions, ShapeRange
from validator.engines.isolation import call_isolated
from validator.engines.library import build_plan

pytestmark = pytest.mark.gpu
LIMIT, REPEATS = 8, 3
TOKENS = ("input_ids", "attention_mask", "token_type_ids")
NETWORKS = {
    "resnet18.fp32": ("FP32", {"x": [3, 224, 224]}, [1000]),
    "minilm.fp32": ("INT64", {name: [-1] for name in TOKENS}, [-1, 384]),
}


def deploy(repository, source):
    kind, inputs, answer = NETWORKS[source.stem]
    (version := repository / source.stem / "1").mkdir(parents=True)
    (version.parent / "config.pbtxt").write_text(
        f'platform: "tensorrt_plan"\nmax_batch_size: {LIMIT}\ndynamic_batching {{}}\n'
        + "".join(f'input [{{ name: "{name}" data_type: TYPE_{kind} dims: {row} }}]\n' for name, row in inputs.items())
        + f'output [{{ name: "y" data_type: TYPE_FP32 dims: {answer} }}]\n'
        + "instance_group [{ kind: KIND_CPU count: 1 }]\n"
    )
    shutil.copy(source, version / "model.onnx")
    ends = (1, 1), (LIMIT // 2, 128), (LIMIT, 512)
    profile = {
        name: ShapeRange(*((batch, *(length if size < 0 else size for size in row)) for batch, length in ends))
        for name, row in inputs.items()
    }
    call_isolated(build_plan, source, BuildOptions(profile, strongly_typed=True), version / "model.plan", seconds=120)


def children_of(process):
    """By each process's parent, since the lists under the threads of `serve` come and go with its HTTP requests."""
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (path / "stat").read_text().rpartition(")")[2].split()[1:2] == [str(process.pid)]:
                yield path.name


def watch(serve, name):
    """The first checks, and when each child of `serve` was first seen. A child lives far longer than a look takes."""
    checks, children = {}, {}

    def has_enough():
        for pid in children_of(serve.process):
            children.setdefault(pid, time.time())
        if result := serve.result(name):
            checks[result["started_at"]] = result
        return len(checks) > REPEATS

    serve.wait_for(has_enough, 60)
    return list(checks.values()), list(children.values())


def test_repeat_checks_start_no_child_process(exported, repository, start_triton, tmp_path, tensorrt):
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda stem: deploy(repository, exported(stem)), NETWORKS))
    triton = start_triton("explicit", "--load-model=*", *LOCAL_TRITON_ARGUMENTS, auto_complete=True)
    settings = {"repository": str(repository), "probe_duty": 1, "compute_budget": 1, "interval": 1}
    seen, logs = {}, []
    try:
        # One `serve` each, so that any child belongs to this model.
        for name in NETWORKS:
            with Sidecar(triton.address, tmp_path / name, "--model", name, **settings) as serve:
                logs.append(serve.log)
                checks, children = watch(serve, name)
            for number, check in enumerate(checks):
                seconds, busy = check["finished_at"] - check["started_at"], check["busy_seconds"]
                print(
                    f"{tensorrt}: {name}, {'repeat' if number else 'first'} check: {check['verdict']}, "
                    f"{check['rows_sent']} rows, {seconds:.2f} s, {busy:.2f} s waiting for Triton, "
                    f"ratio {seconds / max(busy, 1e-9):.2f}, reference {(check['reference'] or {}).get('provider')}"
                )
            in_repeats = sum(seen_at > checks[0]["finished_at"] for seen_at in children)
            seen[name] = {check["verdict"] for check in checks}, len(children) > in_repeats, in_repeats
        assert seen == dict.fromkeys(NETWORKS, ({"healthy"}, True, 0)), (
            "verdicts, a child at first, children in repeats"
        )
    except BaseException:
        print(*(log() for log in logs), triton.log()[-4000:], sep="\n")
        raise
