"""format-1/ is what the first release wrote beside a real Triton, with its repository renamed to /models.

`before/` holds the configs as they were, with the two faulty stand-in engines, and `models/` as quarantined.
`worded/` has states and a report from when some facts about a result were kept only as words.
"""

import json
import shutil
from dataclasses import replace

import pytest

from tests.support.paths import DATA
from tests.support.quarantine import CACHE, HEALTHY, LOAD_ALL, command, served, tree
from validator.core.errors import Refused
from validator.core.results import GapKind, Verdict
from validator.core.results_json import result_from_json, result_json
from validator.core.stored import to_plain
from validator.demo.toy_model import write_model
from validator.quarantine.rules.policy import is_proof, require_proof
from validator.state import codec
from validator.state.status import status_of

FIXTURE = DATA / "format-1"
STORED = (FIXTURE / "state/state.json").read_bytes()
MERGED, UNPROVEN, REPORT = ((FIXTURE / f"worded/{name}.json").read_bytes() for name in ("merged", "unproven", "report"))
REPORTED = {each["name"]: result_from_json(each) for each in json.loads(REPORT)["models"]}


@pytest.fixture
def before(repository, state):
    """Puts the fixture in place, and returns the repository as it was before any quarantine."""
    for name in ("member", "by_hand", "fallen"):
        write_model(repository, name, HEALTHY)
    (repository / "outer/1").mkdir(parents=True)
    shutil.copytree(FIXTURE / "before", repository, dirs_exist_ok=True)
    original = tree(repository)
    shutil.copytree(FIXTURE / "models", repository, dirs_exist_ok=True)
    state.mkdir(parents=True)
    for file in (FIXTURE / "state").iterdir():
        (state / file.name).write_text(file.read_text().replace("/models", str(repository)))
    return original


def holds(whole, part):
    if isinstance(part, dict) and "verdict" in part:  # Its reason is rendered anew, from the same words.
        return whole["summary"].split("; ")[0] == part["reason"].split("; ")[0] and holds(
            [whole.get(key) for key in part if key != "reason"], [part[key] for key in part if key != "reason"]
        )
    if isinstance(part, dict):
        return all(key in whole and holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


@pytest.mark.parametrize("stored", [STORED, MERGED, UNPROVEN], ids=["first", "merged", "unproven"])
def test_every_stored_value_is_kept(stored):
    state, document = codec.decode(stored), json.loads(stored)
    as_format_1 = to_plain(state)
    as_format_1["findings"] = [
        {
            **to_plain(engine),
            "result": result_json(engine.result),
            "beneath": None,
            "judged_by": engine.failures[0].judged_by,
            "acquittals": engine.failures[0].passes,
            "pending": engine.inaction.action,
            "note": engine.inaction.why,
            "proposal": engine.inaction.patches,
        }
        for engine in state.engines
    ]
    former = {"mitigation": "measure", "validated": "vetted", "moved_out": "parked"}
    as_format_1["quarantines"] = [
        {former.get(key, key): value for part in record.values() for key, value in part.items()}
        | {"results": [each["result"] for each in as_format_1["findings"] if each["key"] == record["key"]]}
        for record in as_format_1["quarantines"]
    ]
    assert holds({**as_format_1, "format": 1}, document)
    assert codec.decode(codec.encode(state)) == state


@pytest.mark.parametrize(
    ("what", "kind"),
    [
        ("batches of 5 to 8", GapKind.BATCHES),
        ("batches of 8 of x [512]", GapKind.BATCHES),
        ("all batch sizes", GapKind.BATCHES),
        ("merged requests of x [512]", GapKind.MERGES),
        ("x [512]", GapKind.OTHER),
        ("x [512] against the reference", GapKind.OTHER),
        ("1 of 2 profiles", GapKind.OTHER),
        ("3 batch sizes from 5 to 7", GapKind.OTHER),
    ],
)
def test_the_other_phrases_for_a_gap(what, kind):
    result = result_from_json({**json.loads(REPORT)["models"][0], "unchecked": [what]})
    assert [(gap.what, gap.kind) for gap in result.gaps] == [(what, kind)]


def test_words_become_typed_gaps_and_only_unsent_batches_lower_the_proof():
    assert {name: [gap.kind for gap in result.gaps] for name, result in REPORTED.items()} == {
        "whole": [],
        "unmerged": [GapKind.MERGES, GapKind.REFERENCE],
        "unswept": [GapKind.OTHER, GapKind.REFERENCE],
        "too_large": [GapKind.BATCHES, GapKind.REFERENCE],
    }
    (record,) = codec.decode(UNPROVEN).quarantines
    short = {name: replace(result, sizes_confirmed=(1, 2, 4)) for name, result in REPORTED.items()}
    assert [name for name, result in short.items() if is_proof(record, result, ())] == ["too_large"]


@pytest.mark.parametrize("is_reworded", [False, True], ids=["as found", "said only by its quarantine"])
def test_a_stored_fault_in_merged_requests_still_needs_a_merge_to_be_released(is_reworded):
    document = json.loads(MERGED)
    if is_reworded:
        document["findings"][0]["result"]["reason"] = "batch 2 is off by 100%"
    state = codec.decode(codec.encode(codec.decode(json.dumps(document).encode())))
    (record,), faults = state.quarantines, [engine.result for engine in state.engines]
    whole, unmerged = REPORTED["whole"], REPORTED["unmerged"]
    assert [is_proof(record, result, faults) for result in (whole, unmerged)] == [True, False]
    require_proof(record, faults, {"1": whole.engine_sha256}, 8, [whole])
    with pytest.raises(Refused, match="the report merged none"):
        require_proof(record, faults, {"1": unmerged.engine_sha256}, 8, [unmerged])


def test_a_stored_doubt_about_the_cap_is_said_once_and_ends_with_its_flag():
    (result,) = (engine.result for engine in codec.decode(UNPROVEN).engines)
    assert (result.unproven, result.needs_merge) == (True, False)
    assert [each.reason.count("a cap is unproven") for each in (result, replace(result, unproven=False))] == [1, 0]


def test_a_trial_was_stored_as_its_sentence():
    document = json.loads(STORED)
    sentence = "It may be a new engine, deployed with its full limit: a check will clear the quarantine or put it back."
    document["quarantines"][0]["detail"] = sentence
    state = codec.decode(json.dumps(document).encode())
    assert [record.status.awaiting_check for record in state.quarantines] == [True, False, False]
    assert status_of(state.quarantines[0]).detail == sentence


def test_it_opens_whole_and_releases_offline_byte_for_byte(repository, before):
    status = json.loads(command("status", "--json", "-")[1])
    keys = ("model", "action", "max_batch_size", "original_max_batch_size", "by_hand", "in_effect", "ensembles")
    assert [tuple(map(entry.get, keys)) for entry in status["quarantines"]] == [
        ("by_hand", "cap", 2, 16, True, True, []),
        ("fallen", "fallback", None, 8, False, True, []),
        ("member", "cap", 1, 8, False, True, ["outer"]),
    ]
    findings = [(entry["model"], entry["verdict"]) for entry in status["findings"]]
    assert findings == [("fallen", "wrong"), ("member", "batch_divergent")]
    assert command("release", "--all", "--force", "--offline")[0] == 0
    assert tree(repository) == before


def test_a_sidecar_takes_it_over_unchanged_and_it_releases_on_a_running_triton(
    repository, before, start_triton, watch, online
):
    quarantined, triton = tree(repository), start_triton("explicit", CACHE, LOAD_ALL)
    sidecar = watch(triton)
    sidecar.look()
    assert sidecar.check("member").verdict is Verdict.BATCH_DIVERGENT
    assert sidecar.table.known_faults("fallen")[0].verdict is Verdict.WRONG
    assert [(each.in_effect, each.pending, each.reverts) for each in sidecar.table.statuses().values()] == [
        (1, 0, 0)
    ] * 3
    assert tree(repository) == quarantined
    assert online(triton, "release", "--all", "--force")[0] == 0
    assert (tree(repository), served(sidecar.server, "member", "outer", "by_hand")) == (before, [8, 8, 16])
    assert sidecar.server.config("fallen").backend == "tensorrt"
