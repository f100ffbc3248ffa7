from validator.runners.clients import ClientMemory
from validator.runners.triton import TritonRunner


def runner_for(server, model):
    return TritonRunner(server, server.config(model), "1", 2**24, ClientMemory(), must_get_through=False)
