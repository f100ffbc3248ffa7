"""A splitter's config that someone has edited by hand. The engines are simulated."""

import re

import pytest

from tests.support.product import NO_AUTO_COMPLETE, wait_until
from tests.support.quarantine import FAULTY, LOAD_ALL, is_right
from validator import check_triton
from validator.demo.toy_model import toy_config, write_model
from validator.repository.config import parse_config, read_config

TENSORS = re.sub(r"instance_group.*\n", "", toy_config())
OWN = 'parameters { key: "own" value { string_value: "1" } }\n'
ADDED = 'parameters { key: "added" value { string_value: "2" } }\n'
GROUPS = {
    "none": "",
    "one": "instance_group [{ kind: KIND_GPU count: 1 }]\n",
    "two": "instance_group [{ kind: KIND_GPU gpus: [0] }, { kind: KIND_GPU gpus: [1] }]\n",
}


def edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), count=1)
    assert count, path.read_text()
    path.write_text(text)


@pytest.fixture
def split(repository, offline, tmp_path):
    """split(config) splits m, and gives the path of its config."""
    (settings := tmp_path / "settings.yaml").write_text("has_python_backend: true\ncontrol_mode: none\n")

    def made(config):
        write_model(repository, "m", FAULTY, config)
        code, output = offline("quarantine", "m", "--action=split", "--config", settings)
        assert code == 0, output
        return repository / "m/config.pbtxt"

    return made


@pytest.fixture
def released(repository, offline):
    """released() gives the config that a release leaves, and requires that it leaves no file of ours."""

    def release():
        code, output = offline("release", "m", "--force", "--control-mode=none")
        assert code == 0, output
        assert sorted(path.name for path in (*repository.iterdir(), *repository.glob("m/*"))) == [
            "1",
            "config.pbtxt",
            "m",
        ]
        return read_config(repository / "m/config.pbtxt")

    return release


@pytest.mark.parametrize("groups", GROUPS)
@pytest.mark.parametrize(
    ("pattern", "replacement"),
    [(r"count: \d", "count: 6"), (r'(_limit" value { string_value: )"1"', r'\1"2"'), ("/1/splitter", "/2/splitter")],
    ids=["instances", "limit", "file"],
)
def test_tuning_the_splitter_leaves_nothing_on_the_engine(split, released, groups, pattern, replacement):
    original = TENSORS + GROUPS[groups] + OWN
    edit(split(original), pattern, replacement)
    assert released() == parse_config(original.encode())


def test_a_parameter_that_was_added_stays_and_the_models_own_come_back(split, released):
    edit(split(TENSORS + OWN), r"\Z", ADDED)
    assert released() == parse_config((TENSORS + OWN + ADDED).encode())


def test_a_new_limit_stays_though_a_formatter_dropped_our_comment(split, released):
    path = split(TENSORS)
    edit(path, r"# triton-validator.*\nmax_batch_size: 8", "max_batch_size: 4")
    assert released() == parse_config(TENSORS.replace("max_batch_size: 8", "max_batch_size: 4").encode())


def test_instances_that_can_only_be_meant_for_the_engine_stay(split, released):
    edit(split(TENSORS), r"instance_group {[^}]*}", "instance_group { kind: KIND_GPU count: 2 }")
    assert released() == parse_config(f"{TENSORS} instance_group {{ kind: KIND_GPU count: 2 }}".encode())


@pytest.mark.slow
def test_an_engine_put_back_by_hand_is_checked_itself_and_split_again(repository, split, start_triton, watch):
    path = split(toy_config())
    leftovers = next(line for line in path.read_text().splitlines() if "triton_validator_engine" in line)
    path.write_text(toy_config() + leftovers)
    triton = start_triton("explicit", NO_AUTO_COMPLETE, LOAD_ALL)
    assert [(each.name, each.verdict) for each in check_triton(triton.address).models] == [("m", "batch_divergent")]
    sidecar = watch(triton, defaults={"on_batch_divergent": "split"})
    wait_until(lambda: sidecar.look() is not None and is_right(triton, "m", 8))


@pytest.mark.slow
def test_serve_keeps_a_split_whose_instances_were_tuned(repository, split, start_triton, watch):
    path = split(TENSORS + "instance_group [{ kind: KIND_CPU count: 1 }]\n")
    before = sorted(repository.iterdir())
    edit(path, r"count: \d", "count: 4")
    triton = start_triton("explicit", NO_AUTO_COMPLETE, LOAD_ALL)
    sidecar = watch(triton, defaults={"on_batch_divergent": "split"})
    wait_until(lambda: sidecar.look() is not None and sidecar.table.statuses()["m"].in_effect)
    assert (sorted(repository.iterdir()), is_right(triton, "m", 8)) == (before, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("pattern", "replacement", "reverts"),
    [(r"\Z", ADDED, 0), (r'(_limit" value { string_value: )"1"', r'\1"8"', 1)],
    ids=["kept", "undone"],
)
def test_only_an_edit_that_does_not_last_is_a_revert(
    repository, split, start_triton, watch, pattern, replacement, reverts
):
    path = split(toy_config())
    triton = start_triton("explicit", NO_AUTO_COMPLETE, LOAD_ALL)
    sidecar = watch(triton, defaults={"on_batch_divergent": "split"})
    sidecar.look()
    edit(path, pattern, replacement)
    edited = path.read_text()
    wait_until(
        lambda: sidecar.look() is not None and path.read_text() != edited and sidecar.table.statuses()["m"].in_effect
    )
    (copy,) = repository.glob("m__capped_*/config.pbtxt")
    assert (sidecar.table.statuses()["m"].reverts, "added" in read_config(copy).parameters) == (reverts, not reverts)
    assert is_right(triton, "m", 8)
