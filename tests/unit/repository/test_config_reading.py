import codecs
import os
import random

import pytest

from tests.support.spellings import random_config, spell
from validator.demo.toy_model import toy_config
from validator.repository.config import ConfigError, config_path, parse_config, read_config
from validator.repository.config.limits import with_limit
from validator.repository.config.rewrite import rewrite
from validator.repository.config.syntax import MAX_BYTES

CLEAN = toy_config().encode()


@pytest.mark.parametrize(
    "saved", [CLEAN.replace(b"\n", b"\r\n"), CLEAN.replace(b" ", b"\t"), CLEAN.strip(), b"# caf\xe9\n" + CLEAN]
)
def test_line_ends_tabs_and_the_encoding_of_comments_change_nothing(saved):
    assert parse_config(saved) == parse_config(CLEAN)


@pytest.mark.parametrize(
    ("content", "line", "cause"),
    [
        (codecs.BOM_UTF8 + CLEAN, 1, "byte-order mark"),
        (CLEAN.decode().encode("utf-16"), 1, "byte-order mark"),
        (CLEAN.decode().encode("utf-16-le"), 1, "UTF-16"),
        (b"# a comment\r" + CLEAN.replace(b"\n", b"\r"), 1, "carriage return"),
        (CLEAN.replace(b": 8", ":\u00a08".encode()), 2, "no-break space"),
        (CLEAN.replace(b": 8", b": ${batch}"), 2, "template"),
        (CLEAN.replace(b'"y"', b'"y'), 4, "not closed"),
        (CLEAN.replace(b"TYPE_FP32", b"type_fp32"), 3, "no value named type_fp32"),
        (CLEAN + b"max_batch_size: 4", 7, "multiple"),
        (CLEAN + b"max_batch: 4", 7, 'no field named "max_batch"'),
        (CLEAN + b"input {", 7, "the end of the file"),
        (b"a {" * 100_000, 1, "nested over 32 deep"),
        (b"#" * (MAX_BYTES + 1), None, "over 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_config_names_its_line_and_cause(content, line, cause):
    with pytest.raises(ConfigError, match=cause) as caught:
        parse_config(content)
    assert caught.value.line == line


def test_things_that_are_no_config_file_do_not_hang_or_crash(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path / "pipe", tmp_path / "missing", tmp_path):
        with pytest.raises(ConfigError, match=str(path)):
            read_config(path)


def test_a_named_config_wins_only_where_it_exists(tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs/h.pbtxt").touch()
    assert config_path(tmp_path, "h") == tmp_path / "configs/h.pbtxt"
    assert config_path(tmp_path, "other") == config_path(tmp_path, None) == tmp_path / "config.pbtxt"


def test_damaged_text_is_refused_or_edited_rightly():
    rng, edited = random.Random(7), 0
    for _ in range(1000):
        content = bytearray(spell(rng, random_config(rng)))
        for _ in range(rng.randint(1, 2)):
            at = rng.randrange(len(content))
            content[at : at + rng.randint(0, 3)] = rng.choice(
                [b"", rng.randbytes(1), *b'{ ] " \\ # , - 0 9e99'.split()]
            )
        try:
            target = with_limit(parse_config(bytes(content)), 1)
        except ConfigError:
            continue
        assert parse_config(rewrite(bytes(content), target)) == target
        edited += 1
    assert edited > 50
