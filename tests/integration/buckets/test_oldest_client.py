"""The oldest obstore that the `buckets` extra allows, on a real S3 server. `make test-oldest` does this for all."""

import os
import re
import sys

from uv import find_uv_bin

from tests.support.paths import PROJECT
from tests.support.product import run_cli
from tests.support.quarantine import HEALTHY
from tests.support.tools import output_of
from validator.demo.toy_model import write_model


def test_the_oldest_allowed_client_reads_a_bucket(bucket, repository, tmp_path):
    (version,) = re.findall(r'"obstore>=([\d.]+)"', (PROJECT / "pyproject.toml").read_text())
    install = ("pip", "install", "--python", sys.executable, "--no-deps", "--target", tmp_path / "oldest")
    output_of(find_uv_bin(), *install, f"obstore=={version}")
    write_model(repository, "sound", HEALTHY)
    bucket.upload()
    done = run_cli("lint", bucket.url, env=os.environ | {"PYTHONPATH": str(tmp_path / "oldest")})
    assert done.returncode == 0, done.stdout + done.stderr
