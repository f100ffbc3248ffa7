"""canary on a repository that holds a split, on the real Triton. The engines are simulated."""

import hashlib
import shutil

import pytest

from tests.support.canary import snapshot
from tests.support.product import NO_AUTO_COMPLETE
from tests.support.quarantine import FAULTY, HEALTHY, LOAD_ALL, command, is_right, write_ensemble
from validator.demo.toy_model import toy_config, write_model

pytestmark = pytest.mark.slow
CONFIG = toy_config(extra="dynamic_batching {}")


@pytest.fixture
def split(repository, tmp_path):
    """split(*flags) splits m, a faulty member of an ensemble."""
    write_model(repository, "m", FAULTY, CONFIG)
    write_ensemble(repository, "outer", "m")
    (settings := tmp_path / "settings.yaml").write_text("has_python_backend: true\n")

    def run(*flags):
        code, output = command(
            "quarantine", "m", "--action=split", "--repository", repository, "--config", settings, *flags
        )
        assert code == 0, output

    return run


def deploy_fix(repository, version):
    (folder := repository / "m" / version).mkdir(exist_ok=True)
    (folder / "model.plan").write_bytes(HEALTHY.to_plan())
    (folder / "model.onnx").write_bytes(HEALTHY.onnx)


@pytest.mark.parametrize("version", ["1", "2"])
def test_its_report_on_a_fixed_plan_releases_the_split(repository, split, canary, start_triton, tmp_path, version):
    triton = start_triton("explicit", NO_AUTO_COMPLETE, LOAD_ALL)
    split("--triton", triton.address)
    deploy_fix(repository, version)
    before = snapshot(repository)
    finished, models = canary()
    assert (finished.returncode, list(models), snapshot(repository)) == (0, ["m"], before), finished.stderr
    assert (models["m"]["version"], models["m"]["safe_batch_size"]) == (version, 8)
    assert models["m"]["engine_sha256"] == hashlib.sha256(HEALTHY.to_plan()).hexdigest()

    (proof := tmp_path / "proof.json").write_text(finished.stdout)
    code, output = command("release", "m", "--triton", triton.address, "--repository", repository, "--verified", proof)
    assert code == 0, output
    assert sorted(path.name for path in repository.iterdir()) == ["m", "outer"]
    assert (repository / "m/config.pbtxt").read_text() == CONFIG
    assert is_right(triton, "outer", 8)


@pytest.mark.parametrize(
    ("flags", "name"), [([], "m"), (["--model=m", "--max-batch-size=8"], "m"), (["--model=outer"], "outer")]
)
def test_the_plan_that_was_split_still_fails(split, canary, flags, name):
    split("--offline")
    finished, models = canary(*flags)
    assert (finished.returncode, list(models)) == (1, [name]), finished.stderr
    assert (models[name]["verdict"], models[name]["max_batch_size"]) == ("batch_divergent", 8)


def test_a_deployment_that_removed_the_splitters_version_is_checked(repository, split, canary):
    split("--offline")
    shutil.rmtree(repository / "m/1")
    deploy_fix(repository, "2")
    finished, models = canary()
    assert (finished.returncode, models["m"]["version"]) == (0, "2"), finished.stderr
