"""A misspelt name under `models`, on a real Triton."""

from tests.support.product import run_cli
from tests.support.sidecar import Sidecar, put_model

WARNING = "`models: detecter` are not used, since no model has that name; the nearest model is `detector`"


def test_check_and_serve_warn_once_also_when_a_model_is_chosen(repository, start_triton, tmp_path):
    put_model(repository, "detector")
    triton = start_triton()

    with Sidecar(triton.address, tmp_path, "--model", "detector", models={"detecter": {"precision": "fp32"}}) as serve:
        done = run_cli(
            "check", "--triton", triton.address, "--model", "detector", "--config", tmp_path / "settings.yaml"
        )
        serve.wait_for_verdict("detector", "healthy")

    assert (done.stderr.count(WARNING), serve.log().count(WARNING)) == (1, 1)
