"""Customers of the demo's Triton. Each sends one sample, and knows from the ONNX file what the answer should be."""

import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from validator.core.settings import Settings
from validator.demo.traffic import is_spoilt
from validator.repository.config.traits import signature_of
from validator.runners.onnx import OnnxReference
from validator.triton.server import TritonServer
from validator.triton.wire import decode, encode

CLIENTS = 8
_BURSTS = 5
ROWS_A_ROUND = CLIENTS * (1 + _BURSTS)
"""Sent by asking one at a time, and then all at once."""


class Clients:
    def __init__(self, server: TritonServer, repository: Path, name: str) -> None:
        self._server, self._name = server, name
        (spec,) = signature_of(server.config(name)).inputs
        rng = np.random.default_rng(0)
        self._samples = [rng.standard_normal((1, *spec.shape)).astype(spec.dtype) for _ in range(CLIENTS)]
        with OnnxReference(repository / name / "1/model.onnx", Settings()) as reference:
            self._truths = [reference.infer({"x": sample}).outputs["y"] for sample in self._samples]

    def wrong_one_at_a_time(self) -> int:
        return sum(map(self._gets_wrong_answer, range(CLIENTS)))

    def wrong_all_at_once(self) -> int:
        """Triton's dynamic batcher joins requests that arrive together. That takes luck, so the worst burst counts."""
        together = threading.Barrier(CLIENTS)

        def ask(client: int) -> bool:
            together.wait()
            return self._gets_wrong_answer(client)

        with ThreadPoolExecutor(CLIENTS) as pool:
            return max(sum(pool.map(ask, range(CLIENTS))) for _ in range(_BURSTS))

    def _gets_wrong_answer(self, client: int) -> bool:
        answer = decode(self._server.infer(encode(self._name, "1", {"x": self._samples[client]})))["y"]
        return is_spoilt(answer, self._truths[client])
