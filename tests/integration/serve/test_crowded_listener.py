"""Clients that hold on to a real `serve`, which has the usual limit of 1,024 descriptors. The faults are simulated."""

import contextlib
import http.client
import resource
import select
import signal
import socket
import threading
import time

import pytest
import tritonclient.grpc

from tests.support.product import wait_until
from tests.support.sidecar import put_model, signal_triton
from validator.demo.standin import Fault
from validator.triton.process import free_port

CROWD = 1050
UNFINISHED_HEADER = b"GET /healthz HTTP/1.1\r\nHost: sidecar\r\nX-Slow: "
UNFINISHED_BODY = b"POST /gate/strict HTTP/1.1\r\nHost: sidecar\r\nContent-Length: 60000\r\n\r\n"


def whole(path, body=b""):
    head = f"{'POST' if body else 'GET'} {path} HTTP/1.1\r\nHost: sidecar\r\nContent-Length: {len(body)}\r\n\r\n"
    return head.encode() + body


# The refusal quotes the value, five bytes for each of these, so it fits no socket's buffer.
LARGE_ANSWER = whole("/gate/strict", b'{"metadata": {"require_reference": "%s"}}' % (b"\x7f" * 60000))


@pytest.fixture
def triton(repository, start_triton):
    put_model(repository, "healthy")
    put_model(repository, "faulty", Fault())
    return start_triton("explicit", "--load-model=healthy")


@pytest.fixture
def serve(triton, start_serve):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < 2 * CROWD:
        pytest.skip(f"needs {2 * CROWD} descriptors")
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, hard))
    try:
        sidecar = start_serve(triton.address, "--repository", triton.repository)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        sidecar.wait_for(lambda: sidecar.request("/readyz")[0] == 200)
        yield sidecar
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@contextlib.contextmanager
def crowd(serve, opening, count=CROWD, trickling=False):
    """Clients that send `opening` and read nothing. Trickling ones add a byte twice a second."""
    host, port = serve.address.split(":")
    clients, over = [], threading.Event()

    def trickle():
        while trickling and not over.wait(0.5):
            for client in list(clients):
                with contextlib.suppress(OSError):
                    client.send(b"x")

    (thread := threading.Thread(target=trickle)).start()
    try:
        for _ in range(count):
            clients.append(client := socket.socket())
            # Small buffers at both ends, as on a real network.
            client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
            client.settimeout(30)
            client.connect((host, int(port)))
            with contextlib.suppress(ConnectionError):
                client.sendall(opening)
        yield clients
    finally:
        over.set()
        thread.join()
        for client in clients:
            client.close()


def is_dropped(client):
    poll = select.poll()
    poll.register(client, select.POLLRDHUP)
    return bool(poll.poll(0))


def assert_probes_and_scrapes_are_answered(serve):
    """Sooner than a deadline or a call to a frozen Triton could make room."""
    for path in ("/healthz", "/readyz", "/metrics"):
        with contextlib.closing(http.client.HTTPConnection(serve.address, timeout=4)) as connection:
            connection.request("GET", path)
            assert connection.getresponse().status == 200


def test_capping_goes_on_while_a_crowd_trickles_headers(triton, serve):
    with crowd(serve, UNFINISHED_HEADER, trickling=True) as clients:
        assert_probes_and_scrapes_are_answered(serve)
        assert (is_dropped(clients[0]), is_dropped(clients[-1])) == (True, False)
        with tritonclient.grpc.InferenceServerClient(triton.address) as owner:
            owner.load_model("faulty")
            wait_until(lambda: owner.get_model_config("faulty").config.max_batch_size == 1)
        assert_probes_and_scrapes_are_answered(serve)
    assert "Too many open files" not in serve.log()


def test_gates_that_wait_for_a_frozen_triton_hold_up_no_other_route_and_no_stop(triton, serve):
    signal_triton(triton, signal.SIGSTOP)
    with crowd(serve, whole("/gate")):
        assert_probes_and_scrapes_are_answered(serve)
        started = time.monotonic()
        assert serve.stop() == 0
        assert time.monotonic() - started < 10
    assert "Too many open files" not in serve.log()


@pytest.mark.slow
@pytest.mark.parametrize(
    "opening", [b"", UNFINISHED_BODY, whole("/healthz"), LARGE_ANSWER], ids=["silent", "body", "kept-alive", "unread"]
)
def test_no_other_crowd_locks_out_probes_and_scrapes(serve, opening):
    with crowd(serve, opening, trickling=opening == UNFINISHED_BODY):
        assert_probes_and_scrapes_are_answered(serve)


@pytest.mark.slow
def test_headers_bodies_and_answers_have_a_deadline_that_trickling_does_not_move(serve):
    with (
        crowd(serve, UNFINISHED_HEADER, 1, trickling=True) as (header,),
        crowd(serve, UNFINISHED_BODY, 1, trickling=True) as (body,),
        crowd(serve, LARGE_ANSWER, 1) as (unread,),
    ):
        time.sleep(5)
        assert not any(map(is_dropped, (header, body)))
        wait_until(lambda: all(map(is_dropped, (header, body))), 10)
        time.sleep(2)
        response = http.client.HTTPResponse(unread)
        response.begin()
        with pytest.raises(http.client.IncompleteRead):
            response.read()


def test_port_0_and_ipv6(start_serve):
    """The address is 127.0.0.1 as IPv6 writes it, which also takes a socket that serves both families."""
    try:
        socket.socket(socket.AF_INET6).close()
    except OSError:
        pytest.skip("needs IPv6")
    sidecar = start_serve(f"127.0.0.1:{free_port()}", "--dry-run", "--listen", "[::ffff:127.0.0.1]:0")
    port = sidecar.wait_for(lambda: sidecar.log().partition("http://[::ffff:127.0.0.1]:")[2].partition("/")[0])
    sidecar.address = f"127.0.0.1:{port}"
    assert sidecar.request("/healthz") == (200, "ok\n")
