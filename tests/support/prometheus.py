"""A real Prometheus on the shipped files, and a sidecar for it to scrape."""

import contextlib
import os
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from tests.support.loopback import serving
from tests.support.product import NO_AUTO_COMPLETE
from tests.support.quarantine import write_ensemble
from tests.support.tools import DOCKER, output_of, read_yaml
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_onnx, write_model
from validator.triton.process import free_port


@dataclass(frozen=True)
class Sidecar:
    instance: str
    triton: LocalTriton
    environment: dict


@contextlib.contextmanager
def sidecar(folder, *flags):
    write_model(folder / "models", "good", StandIn(toy_onnx()))
    write_model(folder / "models", "faulty", StandIn(toy_onnx(), (Fault(from_size=3),)))
    write_ensemble(folder / "models", "pipeline", "faulty")
    np.savez(folder / "x.npz", x=np.random.default_rng(0).standard_normal((12, 64), np.float32))
    shipped = read_yaml(DOCKER / "kubernetes/base/settings.yaml")
    (folder / "settings.yaml").write_text(yaml.safe_dump({**shipped, "models": {"good": {"samples": "x.npz"}}}))
    with LocalTriton(folder / "models", folder / "triton", "explicit", ["--load-model=*", NO_AUTO_COMPLETE]) as triton:
        settings = {
            "TRITON": triton.address,
            "REPOSITORY": str(folder / "models"),
            "STATE_DIR": str(folder / "state"),
            "LISTEN": f"127.0.0.1:{free_port()}",
            "CONFIG": str(folder / "settings.yaml"),
        }
        environment = {name: value for name, value in os.environ.items() if not name.startswith("TRITON_VALIDATOR_")}
        environment |= {f"TRITON_VALIDATOR_{name}": value for name, value in settings.items()}
        with serving(
            settings["LISTEN"], "/healthz", sys.executable, "-m", "validator", "serve", *flags, env=environment
        ):
            yield Sidecar(settings["LISTEN"], triton, environment)


def run_in(sidecar, command):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return output_of("sh", "-c", command, env={**sidecar.environment, "PATH": path})
