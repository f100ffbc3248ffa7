"""Clients that send known numbers of rows, and the `incident` command."""

import json
from collections import Counter

import numpy as np
import tritonclient.grpc

from tests.support.product import client_infer
from tests.support.quarantine import command
from validator.core.results import ModelResult, Verdict
from validator.state.history.episode import Episode
from validator.state.history.usage import Load
from validator.triton.statistics import Sent, Statistics

LOAD = Load(limit=8, is_tensorrt=True, merges=True, seen_at=1.0)
FAULTY = ModelResult("m", "1", Verdict.BATCH_DIVERGENT, "off", safe_batch_size=1)


def send(triton, model, *sizes):
    """One request after another, so that each runs at its own size."""
    with tritonclient.grpc.InferenceServerClient(triton.address) as client:
        for size in sizes:
            client_infer(client, model, np.random.default_rng().standard_normal((size, 64)))


def incident(state_dir, model="m", *flags):
    code, output = command("incident", model, "--state-dir", state_dir, "--json", "-", *flags)
    return json.loads(output) if code == 0 else {}


def counts(state_dir, model="m"):
    found = incident(state_dir, model)
    return found.get("client_rows"), found.get("exposed_rows")


def ran(*sizes, requests=None, hits=0, failures=0):
    executions = Counter(sizes)
    seconds = {size: count * (1 + size) / 100 for size, count in executions.items()}
    return Statistics("m", "1", sum(sizes), executions, seconds, hits, requests or len(sizes), 0.0, failures)


def seen(load=LOAD, **facts):
    return Episode("1", load.seen_at, **facts).reloaded(load)


def ours(*sizes, fate="answered"):
    return Counter(Sent("1", size, fate) for size in sizes)
