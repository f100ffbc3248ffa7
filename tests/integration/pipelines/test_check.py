"""`check` on pipelines, on one real Triton. The engines and all faults are simulated."""

import json

import onnx.parser
import pytest
import yaml

from tests.support import pipelines
from tests.support.pipelines import BATCHER, PER_TOKEN, POOLED, TEXT, write_chain, write_pipeline, write_step
from tests.support.product import NO_AUTO_COMPLETE, WatchedTriton, connect, run_cli
from tests.support.sidecar import put_model
from validator import check_triton
from validator.core.errors import TritonError
from validator.demo.standin import Fault

X, LABEL = {"x": "FP32 [64]"}, {"label": "STRING [1]"}
FILES = {"jpeg": {"file": "STRING [1]"}, "raw": {"file": "UINT8 [-1]"}}
FLAWS = {
    "unmasked": "does not mask its padding",
    "reversed": "reverses the batch",
    "mixed_up": "reverses merged requests",
    "mistrained": "has another vocabulary",
    "left": "pads on the left",
}
MEMBERS = ("tokenizer", "encoder")
WORDS = [f"wört{number}" for number in range(10)]
SHOUTING = onnx.parser.parse_model(
    f"""<ir_version: 9, opset_import: ["": 19, "ai.onnx.ml": 2]>
    shout (string[batch, 1] text) => (string[batch, 1] label) {{
      label = ai.onnx.ml.LabelEncoder<keys_strings = {json.dumps(WORDS, ensure_ascii=False)},
        values_strings = {json.dumps([f"{word}!" for word in WORDS], ensure_ascii=False)}>(text)
    }}"""
).SerializeToString()
HOLDS = "dynamic_batching { max_queue_delay_microseconds: 5000 }"


@pytest.fixture(scope="module")
def triton(tmp_path_factory):
    """Each test loads what it needs."""
    (models := (folder := tmp_path_factory.mktemp("pipelines")) / "models").mkdir()
    pipelines.write_tokenizer(models, extra=BATCHER)
    pipelines.write_encoder(models, noise=1e-3, batch_noise=1e-3)
    pipelines.write_encoder(models, Fault(from_size=3), name="miscompiled")
    pipelines.write_encoder(models, name="source", platform="onnxruntime_onnx")
    write_pipeline(models)
    write_pipeline(models, "broken", encoder="miscompiled")
    write_pipeline(models, "trusted", encoder="source", outputs=POOLED | PER_TOKEN)
    write_pipeline(models, "per_token", outputs=PER_TOKEN)
    write_pipeline(models, "tagger", outputs=pipelines.TAGS)
    write_pipeline(models, "broken_per_token", encoder="miscompiled", outputs=PER_TOKEN)
    write_chain(
        models, "unbatched", [{"text": "STRING [-1, 1]"}, pipelines.TOKENS, {"y": "FP32 [-1, 64]"}], MEMBERS, limit=0
    )
    write_pipeline(models, "one_row", limit=1)
    write_chain(models, "outer", [TEXT, POOLED], ["broken"])
    for name, flaw in FLAWS.items():
        pipelines.write_tokenizer(models, f"{name}_tokenizer", flaw, HOLDS * (name == "mixed_up"))
        write_pipeline(models, name, f"{name}_tokenizer", outputs=PER_TOKEN if name == "left" else POOLED)
    pipelines.write_tokenizer(models, "stateful_tokenizer", extra="sequence_batching {}")
    write_pipeline(models, "stateful", "stateful_tokenizer")
    write_step(models, "unloadable", "shout", TEXT, LABEL)
    (models / "unloadable/1/model.py").write_text("import a_missing_package")
    put_model(models, "engine")
    write_step(models, "labeller", "label", POOLED, LABEL)
    write_chain(models, "classify", [TEXT, POOLED, LABEL], ["embed", "labeller"])
    write_step(models, "shouter", "shout", TEXT, LABEL)
    write_chain(models, "shout", [TEXT, LABEL], ["shouter"])
    for name, file in FILES.items():
        write_step(models, f"{name}_decoder", "decode", file, X)
        write_chain(models, name, [file, X, POOLED], [f"{name}_decoder", "engine"])
    with WatchedTriton(models, folder / "triton", "explicit", [NO_AUTO_COMPLETE]) as triton:
        yield triton


@pytest.fixture
def check(triton):
    def run(name, **own):
        with connect(triton) as server:
            for each in (name, *filter(None, [isinstance(own.get("reference"), dict) and own["reference"]["model"]])):
                if not any(entry.name == each and entry.ready for entry in server.index()):
                    server.load(each)
        return check_triton(triton.address, model=name, models={name: own})[name]

    return run


@pytest.mark.slow
def test_samples_ask_for_a_check_and_no_setting_goes_unmentioned(triton, texts, tmp_path):
    with connect(triton) as server:
        for name in ("embed", "per_token", "unmasked"):
            server.load(name)
    models = {
        "embed": {"samples": texts},
        "unmasked": {"samples": texts, "on_batch_divergent": "unload"},
        "per_token": {"precision": "fp16"},
        "tokenizer": {"samples": texts},
        "embedd": {"samples": texts},
        "one_row": {"samples": texts},
    }
    (tmp_path / "settings.yaml").write_text(yaml.safe_dump({"models": models, "exclude": ["miscompiled", "engine"]}))
    reports = ["--json", "-", "--html", tmp_path / "page.html", "--evidence", tmp_path / "evidence"]
    finished = run_cli("check", "--triton", triton.address, "--config", tmp_path / "settings.yaml", *reports)
    results = {model["name"]: model for model in json.loads(finished.stdout)["models"]}
    assert finished.returncode == 1, finished.stderr
    for name, verdict, said in [
        ("encoder", "healthy", "Batches up to 8"),
        ("embed", "healthy", "Batches up to 8"),
        ("unmasked", "batch_divergent", "The fault is in the pipeline, as no check of encoder shows it"),
        ("unmasked", "batch_divergent", "`on_batch_divergent` has no effect"),
        ("per_token", "skipped", "only if they give it `samples` or a `reference`"),
        ("tokenizer", "skipped", "neither an engine nor an ensemble"),
        ("embedd", "skipped", "did you mean embed?"),
        ("one_row", "skipped", "not loaded"),
    ]:
        assert (results[name]["verdict"], said in results[name]["reason"]) == (verdict, True), results[name]
    assert results["embed"]["sizes_confirmed"] == list(range(1, 9))
    faulty = results["unmasked"]
    assert (faulty["is_pipeline"], faulty["at_fault"], faulty["next_step"]) == (True, ["unmasked"], None)
    assert faulty["failing_sample"].startswith(f"{texts}, line ")
    assert "A pipeline is never edited" in finished.stderr
    assert "triton-validator quarantine" not in finished.stderr + (tmp_path / "page.html").read_text()
    assert "trtexec" not in next((tmp_path / "evidence").glob("unmasked*/README.txt")).read_text()


@pytest.mark.parametrize("own", [{"precision": "fp16"}, {"samples": "texts.txt"}], ids=["precision", "samples"])
def test_a_failed_load_counts_only_for_a_model_that_would_be_checked(triton, own):
    with connect(triton) as server, pytest.raises(TritonError):
        server.load("unloadable")
    others = [folder.name for folder in triton.repository.iterdir() if folder.name != "unloadable"]
    report = check_triton(triton.address, repository=triton.repository, models={"unloadable": own}, exclude=others)
    assert (report["unloadable"].verdict, report["unloadable"].errored) == ("skipped", False)


@pytest.mark.slow
def test_repeated_texts_hide_no_fault_and_a_variation_names_its_line(check, tmp_path):
    (log := tmp_path / "log.txt").write_text("where is my parcel\n" * 60 + "how do I change the address on an order\n")
    result = check("broken", samples=str(log))
    assert result.verdict == "batch_divergent"
    assert f"{log}, line " in result.failing_sample


@pytest.mark.parametrize("name", ["embed", "encoder"])
def test_a_model_is_not_its_own_reference(check, texts, name):
    result = check(name, reference={"model": name}, samples=[texts] * (name == "embed"))
    assert (result.verdict, result.reference) == ("inconclusive", None)
    assert "`reference` names the model itself" in result.reason


@pytest.mark.slow
def test_a_faulty_member_is_named_through_a_nested_ensemble(check, texts):
    result = check("outer", samples=texts)
    assert (result.verdict, result.at_fault) == ("batch_divergent", ("miscompiled",))
    assert "The fault is in its member miscompiled" in result.reason


def test_padding_to_the_longest_text_is_no_fault(check, texts):
    assert check("per_token", samples=texts).verdict == "healthy"


def test_text_needs_samples(check):
    result = check("embed")
    assert (result.verdict, result.is_pipeline) == ("inconclusive", True)
    assert "input text is text, which cannot be guessed; give `samples`" in result.reason


@pytest.mark.parametrize("name", ["jpeg", pytest.param("raw", marks=pytest.mark.slow)])
def test_a_decoder_gets_the_files_as_they_are(check, tmp_path, name):
    result = check(name, samples=pipelines.write_pictures(tmp_path))
    assert (result.verdict, result.sizes_confirmed) == ("healthy", tuple(range(1, 9)))


@pytest.mark.slow
class TestMore:
    @pytest.mark.parametrize("name", ["left", "tagger"], ids=["on the left", "of a table as narrow as boxes"])
    def test_padding_is_no_fault(self, check, texts, name):
        assert check(name, samples=texts).verdict == "healthy"

    def test_padding_hides_no_fault(self, check, texts):
        result = check("broken_per_token", samples=texts)
        assert (result.verdict, result.at_fault) == ("batch_divergent", ("miscompiled",))

    def test_a_limit_of_0_over_members_that_batch(self, check, texts):
        result = check("unbatched", samples=texts)
        assert (result.verdict, result.sizes_confirmed) == ("healthy", tuple(range(1, 9)))

    @pytest.mark.parametrize(("name", "needs_merge"), [("reversed", False), ("mixed_up", True)])
    def test_a_step_that_mixes_up_rows(self, check, texts, name, needs_merge):
        result = check(name, samples=texts)
        assert (result.verdict, result.at_fault) == ("batch_divergent", (name,))
        assert (result.safe_batch_size, result.needs_merge) == (1, needs_merge)

    @pytest.mark.parametrize("name", ["embed", "per_token"])
    def test_a_reference_that_shares_the_tokenizer_is_no_client(self, check, texts, name):
        result = check(name, samples=texts, reference={"model": "trusted"})
        assert (result.verdict, result.sizes_confirmed) == ("healthy", tuple(range(1, 9)))
        assert (result.reference.provider, result.unchecked) == ("triton", ())

    def test_an_engine_with_no_reference_is_not_cleared_of_a_fault_at_every_size(self, check, texts):
        result = check("mistrained", samples=texts, reference={"model": "trusted"})
        assert (result.verdict, result.at_fault) == ("wrong", ())
        assert "may be in a member or in the pipeline: encoder has no reference" in result.reason

    def test_text_in_an_answer_is_compared_without_its_numbers(self, check, texts):
        result = check("classify", samples=texts)
        assert result.verdict == "healthy"
        assert "the numbers in output label" in result.unchecked

    def test_a_reference_with_the_same_engine_says_nothing_about_it(self, check, texts):
        result = check("embed", samples=texts, reference={"model": "one_row"})
        assert (result.verdict, result.unchecked) == ("healthy", ("encoder against a reference",))

    def test_an_onnx_file_that_takes_and_gives_text(self, check, tmp_path):
        (tmp_path / "words.txt").write_text("\n".join(WORDS))
        (tmp_path / "whole.onnx").write_bytes(SHOUTING)
        result = check("shout", samples=str(tmp_path / "words.txt"), reference=str(tmp_path / "whole.onnx"))
        assert (result.verdict, result.reference_divergence) == ("healthy", 0), result.reason

    def test_a_reference_alone_asks_for_a_check_and_then_for_samples(self, triton, check):
        own = {"reference": {"model": "trusted"}}
        check("embed", **own)
        others = [folder.name for folder in triton.repository.iterdir() if folder.name != "embed"]
        result = check_triton(triton.address, models={"embed": own}, exclude=others)["embed"]
        assert (result.verdict, "is text, which cannot be guessed" in result.reason) == ("inconclusive", True)

    def test_recorded_text_is_a_reference(self, check, tmp_path):
        recorded = {"data": [{"text": [word]} for word in WORDS], "validation_data": [{"label": ["no"]}] * len(WORDS)}
        (tmp_path / "recorded.json").write_text(json.dumps(recorded))
        result = check("shout", samples=str(tmp_path / "recorded.json"))
        assert (result.verdict, result.at_fault) == ("wrong", ("shout",))

    def test_a_member_that_keeps_state_gets_no_probe(self, check, texts):
        result = check("stateful", samples=texts)
        assert (result.verdict, result.rows_sent) == ("skipped", 0)
        assert "it holds stateful_tokenizer, and a sequence model keeps state" in result.reason

    def test_a_single_word_is_too_little(self, check, tmp_path):
        (tmp_path / "few.txt").write_text("hello\n")
        assert check("embed", samples=str(tmp_path / "few.txt")).verdict == "inconclusive"

    def test_a_limit_of_1_leaves_merges_in_the_members_unchecked(self, check, texts):
        result = check("one_row", samples=texts, reference={"model": "trusted"})
        assert (result.verdict, result.unchecked) == ("healthy", ("merged requests",))
