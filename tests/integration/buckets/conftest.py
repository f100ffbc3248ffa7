import pytest

from tests.support.s3 import Prefix, Relay, S3Server, as_reader  # noqa: F401 (a fixture)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """It binds some ports only seconds after they were chosen, and a parallel test may have taken one by then."""
    for is_last_try in (False, False, True):
        server = S3Server(tmp_path_factory.mktemp("s3"))
        try:
            server.wait()
            yield server
            return
        except AssertionError:
            if is_last_try or "address already in use" not in server.log.read_text():
                raise
        finally:
            server.stop()


@pytest.fixture
def relay(s3):
    with Relay(s3.port) as relay:
        yield relay
        relay.shutdown()
    assert {request.split()[0] for request in relay.requests} <= {"GET"}


@pytest.fixture
def tritons_relay(s3):
    with Relay(s3.port) as relay:
        yield relay
        relay.shutdown()


@pytest.fixture
def bucket(s3, relay, repository):
    return Prefix(s3, relay, repository)
