import os

import pytest

from tests.buckets.rig import READER, Prefix, Relay, S3Server


@pytest.fixture(autouse=True)
def no_other_cloud(monkeypatch):
    """Neither we nor Triton may find the developer's credentials, or ask a metadata service for some."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "AZURE_", "GOOGLE_", "GCE_"))]:
        monkeypatch.delenv(name)
    for name, value in {**READER, "AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1"}.items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3"))
    try:
        server.wait()
        yield server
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
