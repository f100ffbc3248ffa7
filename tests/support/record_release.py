"""Writes release-0.1.0/. It is kept to show how each fact there came about; the tests never run it.

Run it with the Python of a checkout of commit f5ca9a3: `.venv/bin/python record_release.py FOLDER`.
"""

import hashlib
import json
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tritonclient.grpc

from validator.demo.local_sidecar import LocalSidecar
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import compile_graph, toy_config, write_model

GRAPH = compile_graph(
    "small (float[batch, 64] x) => (float[batch, 64] y) { h = Mul(x, w)\n y = Tanh(h) }",
    w=np.random.default_rng(0).standard_normal(64).astype(np.float32),
)
OFF_ALONE = Fault("scale", 0.5, from_size=1)
RARELY = 3000
"""So many executions that no later check of a new load sees the fault again."""
FAULTS = {
    "capped": (Fault(from_size=3),),
    "split": (Fault(from_size=5),),
    "fallen": (OFF_ALONE,),
    "layered": (OFF_ALONE, Fault(from_size=5)),
    "replaced": (Fault(from_size=4),),
    "forced": (Fault(from_size=6),),
    "flaky": (Fault(every=RARELY),),
    "proposed": (Fault(from_size=7),),
}
TUNED = "dynamic_batching { preferred_batch_size: [2, 4, 8] }  # tuned, café\nresponse_cache { enable: true }"
ENSEMBLE = """platform: "ensemble"
max_batch_size: 8
input [{ name: "x" data_type: TYPE_FP32 dims: [64] }]
output [{ name: "y" data_type: TYPE_FP32 dims: [64] }]
ensemble_scheduling { step [{
  model_name: "capped" model_version: -1
  input_map { key: "x" value: "x" } output_map { key: "y" value: "y" }
}] }"""
SETTINGS = {
    "interval": 3600,
    "probe_duty": 1,
    "max_quarantines_per_hour": 20,
    "models": {"split": {"on_batch_divergent": "split"}, "fallen": {"on_wrong": "fallback"}},
}


def deploy(repository, name, faults):
    config = toy_config(extra=TUNED).replace("\n", "\r\n") if name == "capped" else None
    write_model(repository, name, StandIn(GRAPH, faults), config, reference=name in ("capped", "fallen"))


def run(*arguments):
    command = [sys.executable, "-m", "validator", *map(str, arguments)]
    return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout


def send(client, model, *sizes):
    for size in sizes:
        x = tritonclient.grpc.InferInput("x", [size, 64], "FP32")
        x.set_data_from_numpy(np.random.default_rng().standard_normal((size, 64), np.float32))
        client.infer(model, [x])


def live(scratch, triton, client):
    """Returns what the last sidecar published."""
    models, before = scratch / "models", scratch / "before"

    @contextmanager
    def serving(*flags):
        flags += ("--config", scratch / "s.yaml", "--repository", models)
        with LocalSidecar(triton.address, scratch, flags) as serve:
            serve.wait_for(lambda: (seen := serve.json("/verdicts"))["models"] and not seen["waiting"], 300)
            yield serve

    def wait(serve, name, **facts):
        def is_there():
            return any({"name": name, **facts}.items() <= each.items() for each in serve.json("/verdicts")["models"])

        serve.wait_for(is_there, 300)

    send(client, "capped", 1, 2, 4, 8, 8)
    send(client, "outer", 3, 1)
    send(client, "fallen", 1, 4)
    send(client, "split", 2, 8)
    send(client, "replaced", 2, 6)
    send(client, "flaky", *[1] * (RARELY - 20))
    with serving("--exclude", "proposed") as serve:
        for name in ("capped", "split", "fallen", "layered", "replaced", "forced"):
            wait(serve, name, contained=True, stale=False)
        for repository in (before, models):
            deploy(repository, "replaced", ())
        client.load_model("replaced")
        wait(serve, "replaced", verdict="healthy", max_batch_size=8)
        send(client, "capped", 2, 1)
        flags = "--triton", triton.address, "--repository", models, "--state-dir", serve.state_dir
        run("release", "forced", "--force", *flags)
        wait(serve, "forced", contained=False, stale=False)
    send(client, "forced", 8, 1)
    send(client, "proposed", 8, 7, 2)
    for repository in (before, models):  # A reference shows that the capped engine is wrong alone too.
        (repository / "layered/1/model.onnx").write_bytes(GRAPH)
    with serving("--dry-run") as serve:
        wait(serve, "layered", verdict="wrong")
        wait(serve, "flaky", verdict="suspect")
        for name in FAULTS:
            wait(serve, name, stale=False)
        serve.wait_for(lambda: b"proposed/config" in run("status", "--patch", "--state-dir", serve.state_dir))
        return serve.request("/verdicts")[1].encode()


def record(scratch, target):
    models, state = scratch / "models", scratch / "state"
    for name, faults in FAULTS.items():
        deploy(models, name, faults)
    (models / "outer/1").mkdir(parents=True)
    (models / "outer/config.pbtxt").write_text(ENSEMBLE)
    shutil.copytree(models, scratch / "before")
    (scratch / "s.yaml").write_text(json.dumps(SETTINGS))
    flags = "--load-model=*", "--cache-config=local,size=1048576", "--disable-auto-complete-config"
    with (
        LocalTriton(models, scratch / "triton", "explicit", flags) as triton,
        tritonclient.grpc.InferenceServerClient(triton.address) as client,
    ):
        printed = {"verdicts.json": live(scratch, triton, client)}
    printed["status.json"] = run("status", "--json", "-", "--state-dir", state)
    printed["status.patch"] = run("status", "--patch", "--state-dir", state)
    for name in FAULTS:
        printed[f"incident-{name}.json"] = run("incident", name, "--json", "-", "--state-dir", state)

    files = {f"printed/{name}": content for name, content in printed.items()}
    files["former.plan"] = StandIn(GRAPH, FAULTS["replaced"]).to_plan()
    paths = [path for part in ("before", "models", "state") for path in (scratch / part).rglob("*")]
    paths = [path for path in paths if "__pycache__" not in path.parts and path.name != "lock"]
    files |= {str(path.relative_to(scratch)): path.read_bytes() for path in paths if path.is_file()}
    empty = sorted(str(path.relative_to(scratch)) for path in paths if path.is_dir() and not any(path.iterdir()))
    files["empty-folders.txt"] = "".join(f"{name}\n" for name in empty).encode()
    digests = [hashlib.sha256(address.encode()).hexdigest()[:16] for address in (triton.address, "triton:8001")]
    for name, content in files.items():
        for real, neutral in ((models, "/models"), (state, "/state"), (triton.address, "triton:8001")):
            content = content.replace(str(real).encode(), neutral.encode())
        path = target / name.replace(*digests)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        record(Path(folder), Path(sys.argv[1]))
