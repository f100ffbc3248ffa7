"""Models that have clients, and a runner that probes one."""

from validator.demo.toy_model import compile_graph
from validator.runners.clients import ClientMemory
from validator.runners.triton import TritonRunner

IDS = compile_graph("g (int64[n, 64] x) => (float[n, 64] y) { f = Cast<to=1>(x)\n y = Sin(f) }")
CACHED = "dynamic_batching {} response_cache { enable: true }"
STEADY, SATURATED = {"clients": 3, "pause": 0.01}, {"clients": 16, "pause": 0}


def runner_for(server, model):
    return TritonRunner(server, server.config(model), "1", 2**24, ClientMemory(), must_get_through=False)
