"""Deploy versions to a real Triton in each control mode, for the tests of a rollback. The engines are stand-ins."""

import numpy as np
import tritonclient.grpc

from tests.support.product import client_infer, connect, wait_until
from tests.support.quarantine import CACHE, LOAD_ALL, command, write_ensemble
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model

MODES = ("explicit", "poll", "none")
IN_BATCHES, AT_EVERY_SIZE = Fault(), Fault("scale", 0.3, from_size=1)
CACHED = "response_cache { enable: true }\n"


class Deployed:
    """The model `m`, inside the ensemble `outer`. Its version 1 has been seen healthy."""

    def __init__(self, repository, start_triton, state, mode, extra="", outer="", seen=True):
        self.repository, self.folder, self.state, self.mode = repository, repository / "m", state, mode
        write_model(repository, "m", StandIn(toy_onnx(seed=1)), toy_config(extra=extra), reference=False)
        write_ensemble(repository, "outer", "m", extra=outer)
        self.triton = start_triton(mode, CACHE, *[LOAD_ALL] * (mode == "explicit"))
        self.where = ("--triton", self.triton.address, "--repository", repository, "--state-dir", state)
        self.flags = (*self.where, *("--control-mode", mode) * (mode != "explicit"))
        self.settings = {"control_mode": mode}
        if seen:
            self.check()

    def check(self):
        return command("check", "--model", "m", *self.where)[0]

    def put(self, version, *faults, seed=None, reference=False):
        """By rename, and with the config left alone."""
        engine = StandIn(toy_onnx(seed=seed or version), faults)
        staged = write_model(self.repository.parent / "staged", "m", engine, version=version, reference=reference)
        (staged / str(version)).rename(self.folder / str(version))

    def deploy(self, version, *faults, **options):
        self.put(version, *faults, **options)
        if self.mode == "explicit":
            with connect(self.triton) as server:
                server.load("m")
        self.settle(version)

    def settle(self, version):
        """As the operator would have Triton read the disk, in a mode where we cannot."""
        if self.mode == "none":
            self.triton.restart()
        wait_until(lambda: self.served[-1:] == [version])

    def run(self, *arguments):
        return command(*arguments, *self.flags)

    def roll_back(self, *more):
        return self.run("quarantine", "m", "--action", "rollback", *more)

    @property
    def served(self):
        with connect(self.triton) as server:
            return sorted(map(int, server.versions("m")))

    @property
    def folders(self):
        paths = (*self.folder.glob("*/"), *self.folder.glob("*/triton-validator-*"))
        return sorted(path.name.replace("triton-validator-", "") for path in paths if path.is_dir())

    def answer(self):
        with tritonclient.grpc.InferenceServerClient(self.triton.address) as client:
            return client_infer(client, "outer", np.ones((8, 64)))
