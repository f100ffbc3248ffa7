"""Passes every gRPC call on to a real Triton, and notes the loads and unloads.

Triton's log would not do: it names no model for a call, and so cannot tell ours from a deploy tool's beside it.
"""

import json
from concurrent.futures import ThreadPoolExecutor

import grpc
from tritonclient.grpc import service_pb2

_NO_PROXY = [("grpc.enable_http_proxy", 0)]


class Tap(grpc.GenericRpcHandler):
    def __init__(self, triton):
        self.calls = []
        self._models = {folder.name for folder in triton.repository.iterdir()}
        self._channel = grpc.insecure_channel(triton.address, _NO_PROXY)
        self._server = grpc.server(ThreadPoolExecutor(32), handlers=[self])
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"

    def __enter__(self):
        self._server.start()
        return self

    def __exit__(self, *_):
        self._server.stop(None).wait()
        self._channel.close()

    def service(self, details):
        def forward(request, context):
            self._note(details.method.rpartition("/")[2], request)
            try:
                return self._channel.unary_unary(details.method)(request, _deadline(context))
            except grpc.RpcError as error:
                return context.abort(error.code(), error.details())

        def forward_stream(requests, context):
            try:
                yield from self._channel.stream_stream(details.method)(requests, _deadline(context))
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        if details.method.endswith("/ModelStreamInfer"):
            return grpc.stream_stream_rpc_method_handler(forward_stream)
        return grpc.unary_unary_rpc_method_handler(forward)

    def _note(self, method, request):
        if method == "RepositoryModelLoad":
            load = service_pb2.RepositoryModelLoadRequest.FromString(request)
            self._models.add(load.model_name)
            self.calls.append(f"load {load.model_name} {_source(load.parameters)}")
        elif method == "RepositoryModelUnload":
            unload = service_pb2.RepositoryModelUnloadRequest.FromString(request)
            if unload.model_name in self._models:  # Any other name only asks for the control mode.
                self.calls.append(f"unload {unload.model_name}")


def _deadline(context):
    """A call without one reports more time than a deadline can hold."""
    return min(context.time_remaining(), 600)


def _source(parameters):
    if "config" not in parameters:
        return "from disk"
    config = json.loads(parameters["config"].string_param)
    files = ", with files" * any(key.startswith("file:") for key in parameters)
    return f"as {config.get('platform') or config['backend']} at {config.get('max_batch_size', 0)}{files}"
