"""Carry requests to the routes, so that no client can starve the worker or another route."""

import asyncio
import logging
import resource
import socket
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from http import HTTPStatus
from typing import Any

from tornado import httputil
from tornado.httpserver import HTTPServer
from tornado.iostream import IOStream

from validator.core.errors import UsageError
from validator.serve.http.routes import Request, Response, Route, text

log = logging.getLogger(__name__)

MAX_BODY_BYTES = 2**16
_MAX_CONNECTIONS = 512
_THREADS_PER_PATH = 4
_DEADLINE_SECONDS = 10
"""For all of the headers, again for the body, and again for taking the answer."""
_METHODS = ("GET", "HEAD", "POST", "PUT", "PATCH", "DELETE")

_Routes = Mapping[str, Mapping[str, Route]]


class _Lane:
    """One path's threads. Not an executor's, which would keep the process from ending while a route is stuck."""

    def __init__(self) -> None:
        self._turns = asyncio.Semaphore(_THREADS_PER_PATH)

    async def run(self, route: Route, request: Request) -> Response:
        await self._turns.acquire()
        loop = asyncio.get_running_loop()
        answer: asyncio.Future[Response] = loop.create_future()
        answer.add_done_callback(lambda _: self._turns.release())

        def work() -> None:
            try:
                response = route(request)
            except Exception:
                log.exception("an HTTP request failed; this is a bug in triton-validator")
                response = text(HTTPStatus.INTERNAL_SERVER_ERROR, "the request failed; see the log")
            with suppress(RuntimeError):  # The listener has closed.
                loop.call_soon_threadsafe(answer.set_result, response)

        threading.Thread(target=work, name="route", daemon=True).start()
        # The turn is the thread's, also after its client has gone.
        return await asyncio.shield(answer)


class _Server(HTTPServer):
    def serve(self, listener: socket.socket, routes: _Routes) -> None:
        self.routes = routes
        self.lanes = {path: _Lane() for path in routes}
        self.queued_in: dict[IOStream, _Lane | None] = {}
        """Each connection, oldest first. It has no lane until its request is whole."""
        self._limit = min(_MAX_CONNECTIONS, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 2)
        self.add_socket(listener)

    def handle_stream(self, stream: IOStream, address: Any) -> None:
        if len(self.queued_in) >= self._limit:
            # The oldest of the longest queue, so that a crowd pushes out only its own kind.
            ((longest, _),) = Counter(self.queued_in.values()).most_common(1)
            oldest = next(other for other, lane in self.queued_in.items() if lane is longest)
            del self.queued_in[oldest]
            oldest.close()
        self.queued_in[stream] = None
        super().handle_stream(stream, address)

    def start_request(self, server_conn: Any, request_conn: Any) -> httputil.HTTPMessageDelegate:
        return _Exchange(self, request_conn)

    def on_close(self, server_conn: Any) -> None:
        self.queued_in.pop(server_conn.stream, None)
        super().on_close(server_conn)


class _Exchange(httputil.HTTPMessageDelegate):
    """A request and its answer."""

    def __init__(self, server: _Server, connection: Any) -> None:
        self._server, self._connection = server, connection
        self._body = bytearray()

    def headers_received(self, start_line: Any, headers: httputil.HTTPHeaders) -> Awaitable[None] | None:
        path, _, self._query = start_line.path.partition("?")
        self._method, self._path = start_line.method, "/" + path.lstrip("/")
        self._methods = self._server.routes.get(self._path, {})
        length = headers.get("Content-Length", "0")
        if self._method not in _METHODS:
            return self._send(text(HTTPStatus.NOT_IMPLEMENTED, "no route has this method"))
        if "Transfer-Encoding" in headers or not length.isdecimal():
            return self._send(text(HTTPStatus.LENGTH_REQUIRED, "send the body with a Content-Length"))
        if len(length) > 9 or int(length) > MAX_BODY_BYTES:
            advice = f"the body may have {MAX_BODY_BYTES} bytes at most"
            return self._send(text(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, advice))
        return None

    def data_received(self, chunk: bytes) -> None:
        self._body += chunk

    def finish(self) -> None:
        if self._connection.stream.closed():
            return
        self._server.queued_in[self._connection.stream] = self._server.lanes.get(self._path)
        self._connection.set_close_callback(asyncio.create_task(self._answer()).cancel)

    async def _answer(self) -> None:
        if not self._methods:
            response = text(HTTPStatus.NOT_FOUND, "the routes are " + " ".join(self._server.routes))
        elif route := self._methods.get("GET" if self._method == "HEAD" else self._method):
            response = await self._server.lanes[self._path].run(route, Request(self._query, bytes(self._body)))
        else:
            response = text(HTTPStatus.METHOD_NOT_ALLOWED, "use " + " or ".join(self._methods))
        await self._send(response)

    async def _send(self, response: Response) -> None:
        """Also ends the connection, so that none is ever idle."""
        headers = {
            "Server": "triton-validator",
            "Date": httputil.format_timestamp(time.time()),
            "Connection": "close",
            "Content-Type": response.content_type,
            "Content-Length": str(len(response.body)),
            "Cache-Control": "no-store",
            "X-Content-Type-Options": "nosniff",
        }
        if response.status is HTTPStatus.METHOD_NOT_ALLOWED:
            headers["Allow"] = ", ".join(self._methods)
        status = httputil.ResponseStartLine("HTTP/1.1", response.status, response.status.phrase)
        body = b"" if self._method == "HEAD" else response.body
        written = self._connection.write_headers(status, httputil.HTTPHeaders(headers), body)
        await asyncio.wait([written], timeout=_DEADLINE_SECONDS)
        self._connection.close()


async def _serve(listener: socket.socket, routes: _Routes, stop: Future[None]) -> None:
    server = _Server(
        None,
        no_keep_alive=True,
        idle_connection_timeout=_DEADLINE_SECONDS,
        body_timeout=_DEADLINE_SECONDS,
        max_body_size=MAX_BODY_BYTES,
        max_buffer_size=4 * MAX_BODY_BYTES,
    )
    server.serve(listener, routes)
    await asyncio.wrap_future(stop)
    server.stop()
    await server.close_all_connections()


@contextmanager
def listening(address: str, routes: _Routes) -> Iterator[str]:
    """Yields the address in use, which differs from `address` if that has port 0."""
    host, _, port = address.rpartition(":")
    with ExitStack() as stack:
        try:
            listener = stack.enter_context(socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind((host.strip("[]"), int(port)))
            listener.listen(socket.SOMAXCONN)
        except (OSError, TypeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise UsageError(f"cannot listen on {address}: {cause}; choose another address with --listen") from None
        listener.setblocking(False)
        stop: Future[None] = Future()
        thread = threading.Thread(target=asyncio.run, args=(_serve(listener, routes, stop),), name="http", daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set_result, None)
        yield f"{host}:{listener.getsockname()[1]}"
