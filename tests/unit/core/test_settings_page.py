"""docs/settings.md against the code."""

import re

import pytest

from tests.support.paths import PROJECT
from validator.core.settings import ModelSettings, Settings, load_settings
from validator.core.settings.schema import InputSettings, OutputSettings

PAGE = (PROJECT / "docs/settings.md").read_text()
TOP_LEVEL, EACH_MODEL = PAGE.split("\n## Each model")


@pytest.mark.parametrize(
    ("text", "section"), [(TOP_LEVEL, Settings), (EACH_MODEL, ModelSettings)], ids=["top", "model"]
)
def test_every_key_is_listed_with_its_default(text, section):
    listed = dict(re.findall(r"^\| `(\w+)` \| (?:`(.*?)` )?\|", text, re.M))
    assert set(listed) == set(section.model_fields)
    assert (
        section.model_validate({key: default for key, default in listed.items() if default}).model_dump()
        == section().model_dump()
    )


def test_the_keys_of_inputs_and_outputs_are_named():
    for key in (*InputSettings.model_fields, *OutputSettings.model_fields):
        assert f"`{key}" in EACH_MODEL


def test_the_example_loads(tmp_path):
    (tmp_path / "example.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.S)[1])
    assert load_settings(tmp_path / "example.yaml").for_model("ranker").limits.batch == 0.001
