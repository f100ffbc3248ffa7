"""Single-row clients that know the right answers, for the demo and to show what a check costs a busy Triton."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tritonclient.grpc

from validator.core.settings import Settings
from validator.core.tensors import TRITON_NAMES, Array
from validator.demo.standin import cpu_session
from validator.repository.config.traits import signature_of
from validator.runners.onnx import OnnxReference
from validator.triton.server import TritonServer
from validator.triton.wire import decode, encode

_WRONG_BEYOND = 0.1
"""Relative error. The examples are within 0.01 when right and off by 0.2 or more when wrong."""
_TIMEOUT_SECONDS = 60
_SECONDS_AFTER_FAILURE = 0.01
"""A refusal returns at once, and a client that spun on it would count one outage thousands of times."""

Sample = tuple[Array, Array]
"""One row of the input `x` and its right output `y`, each with a batch axis."""
Samples = Callable[[np.random.Generator], Sample]
CLIENTS = 8
_BURSTS = 5
ROWS_A_ROUND = CLIENTS * (1 + _BURSTS)
"""Sent by asking one at a time, and then all at once."""


@dataclass(frozen=True)
class Request:
    sent: float
    """By `time.time`, like the times in a verdict."""
    seconds: float
    error: str | None = None
    spoilt: bool = False


@dataclass(frozen=True)
class Traffic:
    """The requests that have ended so far. It may be read while the clients run."""

    requests: list[Request] = field(default_factory=list)

    @property
    def answered(self) -> int:
        """Rightly or not."""
        return sum(request.error is None for request in self.requests)

    @property
    def failed(self) -> int:
        return self.errors.total()

    @property
    def errors(self) -> Counter[str]:
        return Counter(request.error for request in self.requests if request.error is not None)

    @property
    def spoilt(self) -> int:
        return sum(request.spoilt for request in self.requests)

    @property
    def latencies(self) -> Array:
        return np.array([request.seconds for request in self.requests if request.error is None])

    def between(self, start: float = 0.0, end: float = float("inf")) -> "Traffic":
        """By when they were sent."""
        return Traffic([request for request in self.requests if start <= request.sent < end])

    def __str__(self) -> str:
        reasons = "".join(f"; {count} x {error}" for error, count in self.errors.most_common(3))
        return f"{self.answered} answered, {self.spoilt} spoilt, {self.failed} failed{reasons}"


def fresh_samples(onnx: bytes) -> Samples:
    """No input repeats, so a response cache answers none. Each costs a run of the graph: for small ones only."""
    session = cpu_session(onnx)
    shape = (1, *session.get_inputs()[0].shape[1:])

    def draw(rng: np.random.Generator) -> Sample:
        x = rng.standard_normal(shape, np.float32)
        return x, session.run(["y"], {"x": x})[0]

    return draw


def fixed_samples(samples: Sequence[Sample]) -> Samples:
    return lambda rng: samples[int(rng.integers(len(samples)))]


def is_spoilt(answer: Array, truth: Array) -> bool:
    if answer.shape != truth.shape:
        return True
    # Not `linalg.norm`, whose BLAS threads would compete with the server under test.
    error, signal = (np.square(values, dtype=np.float64).sum() for values in (answer - truth, truth))
    return not error <= _WRONG_BEYOND**2 * signal


@contextmanager
def traffic(address: str, model: str, samples: Samples, clients: int, pause: float = 0.0) -> Iterator[Traffic]:
    """Each client waits for its answer, then for `pause` seconds on average. Yields once each has had a reply."""
    seen, stop = Traffic(), threading.Event()
    under_way = threading.Semaphore(0)

    def run_client() -> None:
        # Unseeded, since a response cache outlives one load.
        rng = np.random.default_rng()
        with tritonclient.grpc.InferenceServerClient(address) as client:
            try:
                seen.requests.append(request := _ask(client, model, samples(rng)))
            finally:
                under_way.release()
            # Equal pauses would keep clients that were once batched together in step for good.
            while not stop.wait(max(pause * rng.uniform(0.5, 1.5), _SECONDS_AFTER_FAILURE if request.error else 0)):
                seen.requests.append(request := _ask(client, model, samples(rng)))

    with ThreadPoolExecutor(max(clients, 1)) as pool:
        running = [pool.submit(run_client) for _ in range(clients)]
        try:
            for _ in running:
                under_way.acquire(timeout=_TIMEOUT_SECONDS)
            yield seen
        finally:
            stop.set()
        for client in running:
            client.result()


def _ask(client: Any, model: str, sample: Sample) -> Request:
    x, truth = sample
    tensor = tritonclient.grpc.InferInput("x", list(x.shape), TRITON_NAMES[x.dtype])
    tensor.set_data_from_numpy(x)
    sent, started = time.time(), time.perf_counter()
    try:
        reply = client.infer(model, [tensor], client_timeout=_TIMEOUT_SECONDS)
    except tritonclient.grpc.InferenceServerException as error:
        return Request(sent, time.perf_counter() - started, error=str(error))
    return Request(sent, time.perf_counter() - started, spoilt=is_spoilt(reply.as_numpy("y"), truth))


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
