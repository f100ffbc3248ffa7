import pytest

from validator.core.settings import Settings
from validator.core.settings.schema import unknown_model_warnings

MODELS = ("classifier", "detector", "detector_shadow", "OCR", "ocs")


def warnings_for(*names, existing=MODELS):
    return unknown_model_warnings(Settings(models={name: {"precision": "fp16"} for name in names}), existing)


@pytest.mark.parametrize(("written", "meant"), [("detecter", "detector"), ("Detector", "detector"), ("ocr", "OCR")])
def test_a_misspelt_name_is_told_the_nearest_model(written, meant):
    assert warnings_for(written) == [
        f"the settings under `models: {written}` are not used, since no model has that name; "
        f"the nearest model is `{meant}`"
    ]


def test_each_unknown_name_gets_one_warning_and_a_known_one_none():
    first, second = warnings_for("clasifier", "detector", "detector_shado", existing=iter(MODELS))
    assert first.endswith("`classifier`")
    assert second.endswith("`detector_shadow`")
    assert warnings_for(*MODELS) == []


def test_with_no_models_none_is_the_nearest():
    assert warnings_for("m", existing=()) == [
        "the settings under `models: m` are not used, since no model has that name"
    ]
