"""Throughput through a split, against clients that send its capped engine the safe batches themselves."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import tritonclient.grpc

from benchmarks.rig import WIDE_ROW, client_infer, scratch_triton, side_by_side, write_wide_model
from benchmarks.table import Row
from validator.core.settings import Settings
from validator.core.tensors import Array
from validator.demo.clients import is_spoilt
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import StandIn
from validator.demo.toy_model import toy_onnx, write_model
from validator.quarantine.manual import by_hand
from validator.state.record import Mitigation

_TARGET = 0.8
_ROWS = 8
_ROUNDS = 7


def run() -> list[Row]:
    with scratch_triton("explicit") as triton:
        write_model(triton.repository, "slow", StandIn(toy_onnx(), seconds=0.005))
        write_model(triton.repository, "instant", StandIn(toy_onnx()))
        write_wide_model(triton.repository, "wide")
        write_wide_model(triton.repository, "whole")
        triton.arguments.append("--load-model=*")
        triton.start()
        return [
            *compare(triton, "slow", "a 5 ms engine", _batch(64), requests=20),
            *compare(triton, "instant", "an instant engine", _batch(64), requests=100),
            *compare(triton, "wide", "4 MB rows", _batch(WIDE_ROW), requests=4),
            ceiling(triton, "whole", "4 MB rows", _batch(WIDE_ROW)),
        ]


def ceiling(triton: LocalTriton, model: str, what: str, batch: Array) -> Row:
    """What one large message costs by itself, which no splitter can win back."""
    with tritonclient.grpc.InferenceServerClient(triton.address) as client:
        whole, by_row = side_by_side(
            lambda: client_infer(client, model, batch),
            lambda: np.concatenate([client_infer(client, model, row[None]) for row in batch]),
            rounds=4 * _ROUNDS,
        )
    return Row(f"Full batches of {what} with no split, 1 client", "", f"{by_row / whole:.0%}", None)


def compare(triton: LocalTriton, model: str, what: str, batch: Array, requests: int) -> list[Row]:
    """Splits the model at 1, and leaves it so. Each client sends `batch` that many times in a round."""
    settings = Settings(triton=triton.address, repository=(triton.repository,), state_dir=triton.scratch / "state")
    with by_hand(settings, offline=False) as operator:
        operator.quarantine(model, Mitigation("split", 1), "to measure it")
    (engine,) = (folder.name for folder in triton.repository.glob(f"{model}__capped_*"))

    def through_split(client: object) -> Array:
        return client_infer(client, model, batch)

    def row_by_row(client: object) -> Array:
        return np.concatenate([client_infer(client, engine, row[None]) for row in batch])

    def keep_sending(send: Callable[[object], Array]) -> None:
        with tritonclient.grpc.InferenceServerClient(triton.address) as client:
            for _ in range(requests):
                send(client)

    def together(send: Callable[[object], Array], clients: int) -> None:
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(keep_sending, [send] * clients))

    with tritonclient.grpc.InferenceServerClient(triton.address) as client:
        if is_spoilt(through_split(client), row_by_row(client)):
            raise RuntimeError(f"the split of {model} gives other answers than its engine")
    rows = []
    for clients in (1, 4):
        contenders = (partial(together, send, clients) for send in (through_split, row_by_row))
        ours, theirs = (clients * requests * len(batch) / each for each in side_by_side(*contenders, rounds=_ROUNDS))
        label, target = f"Split of {what}, {clients} client{'s' * (clients > 1)}", f"at least {_TARGET:.0%}"
        detail = f"{ours:,.0f} rows a second against {theirs:,.0f}"
        rows.append(Row(label, target, f"{ours / theirs:.0%}", ours / theirs >= _TARGET, detail))
    return rows


def _batch(width: int) -> Array:
    return np.random.default_rng(0).standard_normal((_ROWS, width), np.float32)
