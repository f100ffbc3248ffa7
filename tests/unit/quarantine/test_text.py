"""Our edit in the user's text."""

import random

import pytest

from tests.support.quarantine import EVERY_TRAP
from tests.support.spellings import random_config, spell
from validator.demo.toy_model import toy_config
from validator.quarantine.rules.mitigations import with_mitigation
from validator.quarantine.rules.text import parse_plain, with_our_edit, without_our_edit
from validator.repository.config import parse_config
from validator.repository.config.syntax import comments_in
from validator.state.record import Edit, Mitigation, as_text

ORIGINAL = toy_config(extra=EVERY_TRAP).encode()
COMMENT = b"# triton-validator: why\n"
PARAMETER = b'parameters { key: "triton_validator_edit" value { string_value: "1" } }\n'
CAP = Mitigation("cap", 1)


def edited(original, mitigation=CAP, comment="why"):
    written = with_our_edit(original, with_mitigation(parse_config(original), mitigation), comment)
    return written, Edit("config.pbtxt", "", as_text(original), as_text(written))


def test_a_cap_changes_only_what_must_change():
    assert edited(ORIGINAL, Mitigation("cap", 4))[0] == PARAMETER + (
        ORIGINAL.replace(b"max_batch_size: 8", COMMENT + b"max_batch_size: 4")
        .replace(b"[4, 8]", b"[4]")
        .replace(b"enable: true", b"enable: false")
        .replace(b'"w" batch_size: 8', b'"w" batch_size: 4')
        .replace(b", { batch_size: 8 }", b"")
    )


def test_a_reason_stays_inside_its_comment():
    written, _ = edited(b"max_batch_size: 8", comment='x\nname: "y"\r\0\udcff' + "z" * 1000)
    assert len(written.splitlines()) == 3
    assert parse_config(written) == parse_config(PARAMETER + b"max_batch_size: 1")


@pytest.mark.parametrize("seed", range(2))
def test_any_spelling_is_edited_and_restored(seed):
    rng = random.Random(seed)
    for _ in range(50):
        config = random_config(rng)
        original = spell(rng, config)
        assert parse_config(original) == config
        for mitigation in (
            Mitigation("cap", rng.randint(1, config.max_batch_size - 1)),
            Mitigation("fallback", 0, (), "a.onnx"),
        ):
            written, edit = edited(original, mitigation)
            assert parse_plain(written) == with_mitigation(config, mitigation)
            assert [text for text in comments_in(written) if b"triton-validator" not in text] == comments_in(original)
            assert (b"\r\n" in original.partition(b"\n")[0] + b"\n") <= (written.count(b"\n") == written.count(b"\r\n"))
            assert without_our_edit(written, edit) == original

            theirs = b'\nname: "theirs"  # their comment\n'
            undone = without_our_edit(written + theirs, edit)
            assert parse_config(undone) == parse_config(original + theirs)
            assert undone.endswith(theirs)
            reformatted = spell(rng, parse_config(written))
            assert parse_config(without_our_edit(reformatted, edit)) == config


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (b"count: 1", b"count: 3"),
        (b'platform: "tensorrt_plan"\n', b'platform: "tensorrt_plan"\n# a note beside ours\n'),
        (b"# tuned", b"# retuned"),
        (b'name: "w"', b'name: "warm"'),
        (b"\n", b"\r\n"),
    ],
)
def test_release_keeps_an_edit_made_meanwhile(old, new):
    written, edit = edited(ORIGINAL, Mitigation("cap", 4))
    undone = without_our_edit(written.replace(old, new), edit)
    assert parse_config(undone) == parse_config(ORIGINAL.replace(old, new))
    assert new in undone
    assert b"triton-validator" not in undone


def test_an_edit_on_another_line_comes_back_byte_for_byte():
    written, edit = edited(ORIGINAL)
    assert without_our_edit(written.replace(b"count: 1", b"count: 3"), edit) == ORIGINAL.replace(
        b"count: 1", b"count: 3"
    )


def test_a_limit_of_their_own_is_kept_and_still_loads():
    written, edit = edited(ORIGINAL)
    undone = parse_config(without_our_edit(written.replace(b"max_batch_size: 1", b"max_batch_size: 4"), edit))
    assert (undone.max_batch_size, undone.model_warmup[0].batch_size) == (4, 4)
    assert list(undone.dynamic_batching.preferred_batch_size) == [4]


def test_a_newly_deployed_file_is_wholly_theirs():
    deployed = toy_config(16).encode()
    assert without_our_edit(deployed, edited(ORIGINAL)[1]) == deployed
