from tests.support.lint_cases import BARE_MEMBER, engine, ensemble, member, python, write_files
from validator.canary.launch import Launch
from validator.canary.run import Canary, select
from validator.core.settings import Settings
from validator.lint.rules import read_repository


def test_without_a_choice_every_model_is_loaded_and_each_member_before_its_ensemble(repository):
    write_files(repository, engine(), "engine")
    models = read_repository(write_files(repository, ensemble() | member() | python(folder="tokenizer")))
    everything = select(models, Settings())
    assert (everything.checked, everything.loaded) == (("engine",), ("engine", "m_a", "m", "tokenizer"))
    assert select(models, Settings(exclude="m_a")).loaded == ("engine", "tokenizer")
    assert select(models, Settings(model="engine"), only_chosen=True).loaded == ("engine",)
    assert select(models, Settings(model="engine")) == everything, "a settings file says only what to check"


def test_lint_is_told_the_servers_default_limit(repository):
    models = read_repository(write_files(repository, ensemble() | BARE_MEMBER))
    for arguments, codes in (((), ["ensemble-batch-size"]), (("--backend-config=default-max-batch-size=8",), [])):
        canary = Canary(models, Settings(), Launch(image="i", arguments=arguments))
        assert [finding.code for finding in canary.findings(None)] == codes
