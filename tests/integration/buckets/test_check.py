"""`check` and `lint` on a real Triton and a real S3 server. The engines and their faults are simulated."""

import json

import onnx
import pytest

from tests.support.lint_cases import plan
from tests.support.product import run_cli
from tests.support.quarantine import FAULTY, HEALTHY, command
from validator.core.files import file_sha256
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model
from validator.engines.inspection import why_no_tensorrt

WRONG = StandIn(toy_onnx(), faults=(Fault("scale", 0.25, from_size=1),))


def check(triton, *arguments):
    done = run_cli("check", "--triton", triton.address, "--json", "-", *arguments)
    return done, {model["name"]: model for model in json.loads(done.stdout)["models"]}


@pytest.mark.slow
def test_check_finds_a_wrong_engine_by_the_source_in_the_bucket(bucket, repository, start_triton, tmp_path):
    write_model(repository, "upscaler", WRONG)
    source = repository / "upscaler/1/model.onnx"
    onnx.save(onnx.load(source), source, save_as_external_data=True, location="the weights #1.data")
    write_model(repository, "segmenter", FAULTY, reference=False)
    bucket.upload()
    triton = start_triton(repository=bucket.for_triton)
    (tmp_path / "settings.yaml").write_text("model_config_name: h100")

    done, models = check(
        triton,
        "--repository",
        bucket.url,
        "--html",
        tmp_path / "page.html",
        "--evidence",
        tmp_path / "evidence",
        "--config",
        tmp_path / "settings.yaml",
    )

    assert (done.returncode, models["upscaler"]["verdict"]) == (1, "wrong"), done.stderr
    assert models["upscaler"]["engine_sha256"] == file_sha256(repository / "upscaler/1/model.plan")
    assert models["upscaler"]["engine_path"] == f"{bucket.url}/upscaler/1/model.plan"
    assert f"Reference: {bucket.url}/upscaler/1/model.onnx" in " ".join(done.stderr.split())
    assert f"--repository {bucket.url} segmenter" in " ".join(done.stderr.split())
    assert models["upscaler"]["next_step"].startswith("triton-validator repair upscaler/1/model.onnx ")
    assert models["upscaler"]["next_step"].endswith(
        f"--model-config-name h100 --output ../repaired-upscaler  # in a download of {bucket.url}"
    )
    written = [tmp_path / "page.html", *tmp_path.glob("evidence/*/README.txt")]
    assert len(written) == 3
    assert "/trees/" not in "".join([done.stdout, done.stderr, *(path.read_text() for path in written)])


@pytest.mark.slow
def test_a_reference_may_lie_in_a_bucket_while_the_repository_does_not(bucket, repository, start_triton, tmp_path):
    write_model(repository, "m", WRONG, reference=False)
    write_model(repository, "other", HEALTHY)
    bucket.put("sources/m.onnx", WRONG.onnx)
    (tmp_path / "settings.yaml").write_text(f"models: {{m: {{reference: '{bucket.url}/sources/m.onnx'}}}}")
    triton = start_triton()

    _, models = check(triton, "--repository", repository, "--config", tmp_path / "settings.yaml")
    assert (models["m"]["verdict"], models["other"]["verdict"]) == ("wrong", "healthy")

    bucket.delete("sources/m.onnx")
    done, models = check(triton, "--repository", repository, "--config", tmp_path / "settings.yaml")
    assert (done.returncode, models["m"]["verdict"], models["other"]["verdict"]) == (3, "inconclusive", "healthy")
    assert f"{bucket.url}/sources holds nothing" in models["m"]["reason"]


@pytest.mark.slow
def test_a_source_too_large_for_the_cache_is_no_pass(bucket, repository, start_triton, monkeypatch):
    write_model(repository, "m", WRONG)
    bucket.upload()
    monkeypatch.setenv("TRITON_VALIDATOR_BUCKET_CACHE_SIZE", "10KB")

    done, models = check(start_triton(repository=bucket.for_triton), "--repository", bucket.url)

    assert (done.returncode, models["m"]["verdict"]) == (3, "inconclusive")
    assert "`bucket_cache_size` is 10,000; raise that" in models["m"]["reason"]


def test_lint_says_of_a_bucket_what_it_says_of_the_same_folder(bucket, repository):
    write_model(repository, "sound", HEALTHY)
    write_model(repository, "narrow", HEALTHY, toy_config().replace("[64]", "[32]"))
    write_model(repository, "unparsable", HEALTHY, "max_batch_size: eight")
    write_model(repository, "served", HEALTHY, toy_config(platform="onnxruntime_onnx").replace('"x"', '"z"'))
    write_model(repository, "pointer", HEALTHY)
    (repository / "pointer/1/model.plan").write_text("version https://git-lfs.github.com/spec/v1\n")
    bucket.upload()

    code, output = command("lint", bucket.url)

    assert (code, output.replace(bucket.url, str(repository))) == command("lint", repository)
    assert code == 1
    assert {line.split(": ")[1] for line in output.splitlines() if line.startswith("error")} == {
        "unparsable",
        "served",
        "pointer",
    }
    assert f"narrow: in its reference {bucket.url}/narrow/1/model.onnx" in output


def test_lint_reads_a_plans_version_without_keeping_the_plan(bucket, repository, tmp_path):
    (write_model(repository, "m", HEALTHY, reference=False) / "1/model.plan").write_bytes(plan(11, 1, 0, 106))
    bucket.upload()
    code, output = command("lint", bucket.url, "--triton-release=24.10")
    assert (code, "built by TensorRT 11.1.0.106" in output) == (1, True)
    assert why_no_tensorrt() is None or not list(tmp_path.glob("xdg-state/**/cache/**/model.plan"))


@pytest.mark.parametrize("verb", ["check", "serve", "lint"])
@pytest.mark.parametrize(
    ("trouble", "said"),
    [
        ("AWS_SECRET_ACCESS_KEY=mistyped", "403 SignatureDoesNotMatch; check the credentials"),
        ("AWS_ACCESS_KEY_ID=lister AWS_SECRET_ACCESS_KEY=lister-secret", "403 AccessDenied; check the credentials"),
        ("another prefix", "holds nothing; give the prefix"),
        ("cut", "check the address"),
    ],
)
def test_a_bucket_that_cannot_be_read_stops_the_command(bucket, relay, repository, monkeypatch, verb, trouble, said):
    write_model(repository, "m", WRONG)
    bucket.upload()
    relay.is_cut = trouble == "cut"
    for pair in (word.split("=") for word in trouble.split() if "=" in word):
        monkeypatch.setenv(*pair)
    url = bucket.url + "-2" * (trouble == "another prefix")
    flags = ["--triton", f"127.0.0.1:{relay.port}", *["--listen", "127.0.0.1:0"] * (verb == "serve"), "--repository"]

    code, output = command(verb, *flags * (verb != "lint"), url)

    assert code == 3
    assert url in output
    assert said in output
    assert len(output) < 500
    assert "mistyped" not in output
