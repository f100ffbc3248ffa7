"""The README's commands run as written, but for their addresses, and the manual's links lead somewhere."""

import re
import shlex
import subprocess
import sys

import pytest

from tests.support.paths import PROJECT
from tests.support.product import connect, run_cli, wait_until
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_onnx, write_model
from validator.triton.process import free_port

README = (PROJECT / "README.md").read_text()


def test_the_commands_find_cap_and_release_a_faulty_model(repository, start_triton):
    config = write_model(repository, "segmenter", StandIn(toy_onnx(), (Fault(),))) / "config.pbtxt"
    original, triton = config.read_bytes(), start_triton("explicit", "--load-model=*")
    text = README.replace("localhost:8001", triton.address).replace("127.0.0.1:8003", f"127.0.0.1:{free_port()}")
    check, check_with_files, serve, status, release, lint = (
        shlex.split(line, comments=True) for line in re.findall(r"^triton-validator (.*)", text, re.M)
    )

    def run(arguments):
        return run_cli(*arguments, cwd=repository.parent)

    assert [run(check).returncode, run(check_with_files).returncode] == [1, 1]
    sidecar = subprocess.Popen([sys.executable, "-m", "validator", *serve], cwd=repository.parent)
    try:
        with connect(triton) as server:
            wait_until(lambda: server.config("segmenter").max_batch_size == 1 and config.read_bytes() != original)
    finally:
        sidecar.terminate()
        assert sidecar.wait(60) == 0
    assert "segmenter" in run(status).stdout
    assert run(release).returncode == 0
    assert config.read_bytes() == original
    assert run(lint).returncode == 0
    assert "run that `release`, and then **restart Triton**" in README
    with connect(triton) as server:
        assert server.config("segmenter").max_batch_size == 1
    with connect(triton.restart()) as server:
        assert server.config("segmenter").max_batch_size == 8


@pytest.mark.slow
def test_the_demo_prints_what_the_readme_shows():
    demo = run_cli("demo", "--simulate")
    assert demo.returncode == 0, demo.stderr
    # How many clients meet in one batch is up to the scheduler, and the first line depends on the GPU.
    shown = re.sub(r"\d+", "N", re.search(r"```text\n(.*?)```", README, re.S)[1]).splitlines()[1:]
    assert demo.stdout.split("\n\n")[-2].startswith("6. With Triton and the sidecar gone")
    assert set(shown) - {"..."} <= set(re.sub(r"\d+", "N", demo.stdout).splitlines())


@pytest.mark.parametrize("target", re.findall(r"^make (\S+)", README, re.M))
def test_the_make_targets_exist(target):
    assert subprocess.run(["make", "--dry-run", target], cwd=PROJECT, capture_output=True).returncode == 0


@pytest.mark.parametrize(
    "page", [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))], ids=lambda page: page.name
)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
