"""From sample files to report files, through the command line and the real Triton."""

import json
from xml.etree import ElementTree

import numpy as np
import yaml
from PIL import Image

from tests.support.graphs import write_served
from tests.support.in_process import TOY
from tests.support.product import run_cli
from validator.demo.standin import Fault, StandIn, StandInRunner
from validator.demo.toy_model import compile_graph

PICTURES = compile_graph("g (float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Tanh(x) }")


def test_samples_decide_verdicts_and_reach_the_reports(repository, start_triton, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((12, 64), np.float32)
    y = StandInRunner(StandIn(TOY)).infer({"x": x}).outputs["y"]
    recorded = {"data": [{"x": row} for row in x.tolist()], "validation_data": [{"y": row} for row in y.tolist()]}
    (tmp_path / "recorded.json").write_text(json.dumps(recorded))
    np.savez(tmp_path / "narrow.npz", x=x[:, :60])
    (tmp_path / "photos").mkdir()
    pixels = rng.integers(0, 256, (32, 16, 20, 3), np.uint8)
    for number, picture in enumerate(pixels):
        Image.fromarray(picture).save(tmp_path / f"photos/{number}.png")
    models = {
        "right": (StandIn(TOY), "recorded.json", "healthy"),
        "wrong": (StandIn(TOY, (Fault(from_size=1),)), "recorded.json", "wrong"),
        "misfit": (StandIn(TOY), "narrow.npz", "inconclusive"),
        "pictures": (StandIn(PICTURES, (Fault(from_size=4),)), "photos", "batch_divergent"),
    }
    for name, (standin, _, _) in models.items():
        write_served(repository, name, standin, reference=False)
    settings = {"triton": start_triton().address, "models": {name: {"samples": m[1]} for name, m in models.items()}}
    settings["models"]["pictures"]["generated_inputs"] = False  # Its stand-in has no profile to end the lengths.
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump(settings))

    files = ["--html", tmp_path / "page.html", "--junit", tmp_path / "junit.xml", "--evidence", tmp_path / "evidence"]
    run = run_cli("check", "--config", tmp_path / "settings.yaml", "--seed", 1, "--json", "-", *files)

    results = {result["name"]: result for result in json.loads(run.stdout)["models"]}
    assert {name: result["verdict"] for name, result in results.items()} == {name: m[2] for name, m in models.items()}
    assert results["right"]["reference"]["provider"] == "recorded"
    assert "narrow.npz: x has shape [12, 60], but one sample of it must be [64]" in results["misfit"]["reason"]
    (sent,) = (tmp_path / "evidence").glob("pictures-v1-*/input-0-x.bin")
    rows = np.round(255 * np.fromfile(sent, np.float32)).reshape(4, 3, 16, 20).transpose(0, 2, 3, 1)
    assert all((row == pixels).all(axis=(1, 2, 3)).any() for row in rows)
    assert (tmp_path / "page.html").read_text().count("data:image/png") == 3
    assert ElementTree.parse(tmp_path / "junit.xml").getroot().get("errors") == "1"
