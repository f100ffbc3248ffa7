"""Configs as people write them: our own, and other people's where they lie beside the checkout."""

import shutil

import pytest

from tests.support.product import connect
from tests.support.quarantine import CACHE, command, tree
from validator.core.errors import TritonError
from validator.demo.standin import StandIn
from validator.repository.config import ConfigError, read_config
from validator.repository.config.rewrite import rewrite
from validator.repository.config.traits import is_onnx, model_file_name

REASONS = ("static batch", "direct sequence batching", "does not parse")


def lay_out(source, repository):
    """Returns the names of the models that are no ensemble."""
    names = []
    for path in [source] if source.is_file() else sorted(source.glob("*/config.pbtxt")):
        try:
            config = read_config(path)
        except ConfigError:
            config = None
        name = (config and config.name) or (path.parent.name if source.is_dir() else "m")
        (repository / name / "1").mkdir(parents=True)
        shutil.copyfile(path, repository / name / "config.pbtxt")
        if not (config and config.HasField("ensemble_scheduling")):
            names.append(name)
    return names


def cases(configs):
    return sorted([*configs.glob("*.pbtxt"), *configs.glob("[eu]n*/*")])


def test_each_is_capped_and_restored_or_refused_for_a_stated_reason(configs, tmp_path):
    codes = []
    for number, source in enumerate(cases(configs)):
        repository = tmp_path / str(number)
        flags = ("--offline", "--repository", repository, "--state-dir", tmp_path / f"state-{number}")
        names, before = lay_out(source, repository), tree(repository)
        for name in names:
            code, output = command("quarantine", name, *flags)
            codes.append(code)
            if code:
                assert (code, any(reason in output for reason in REASONS)) == (1, True), output
            else:
                assert read_config(repository / name / "config.pbtxt").max_batch_size == 1
        assert command("release", "--all", "--force", *flags)[0] == 0
        assert tree(repository) == before, source
    print(f"{codes.count(0)} capped, {codes.count(1)} refused")
    assert codes.count(0) > len(codes) / 2


def run_on_a_cpu(folder):
    """Changes only what this machine lacks: a GPU, other backends, and the files that the config names."""
    path = folder / "config.pbtxt"
    config = read_config(path)
    if config.HasField("ensemble_scheduling"):
        return
    if not is_onnx(config):
        config.platform, config.backend = "tensorrt_plan", ""
    del config.instance_group[1:]
    group = config.instance_group[0] if config.instance_group else config.instance_group.add()
    group.kind, group.count = group.KIND_CPU, 1
    group.ClearField("gpus")
    config.ClearField("parameters")
    config.ClearField("version_policy")
    for output in config.output:
        if output.label_filename:
            (folder / output.label_filename).write_text("label\n")
    path.write_bytes(rewrite(path.read_bytes(), config))
    engine = folder / "1" / model_file_name(config)
    engine.parent.mkdir(parents=True, exist_ok=True)
    engine.write_bytes(StandIn().to_plan())


def loads(server, name):
    try:
        server.load(name)
    except TritonError:
        return False
    return True


@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("configs", "pattern"),
    [("own", "birdsong"), *(pytest.param(whose, "*", marks=pytest.mark.slow) for whose in ("own", "public"))],
    indirect=["configs"],
)
@pytest.mark.slow
def test_each_that_loaded_on_triton_still_loads_capped(configs, tmp_path, start_triton, pattern):
    sources = [source for source in cases(configs) if source.match(pattern) and source.parent.name != "unparsable"]
    still_loading = 0
    for number, source in enumerate(sources):
        repository = tmp_path / str(number)
        members = lay_out(source, repository)
        for folder in repository.iterdir():
            run_on_a_cpu(folder)
        triton = start_triton("explicit", CACHE, repository=repository, auto_complete=True)
        with connect(triton) as server:
            loaded = [folder.name for folder in repository.iterdir() if loads(server, folder.name)]
            flags = ("--triton", triton.address, "--repository", repository, "--state-dir", tmp_path / f"s{number}")
            for name in set(members).intersection(loaded):
                code, output = command("quarantine", name, *flags)
                assert code == 0 or any(reason in output for reason in REASONS), (source, output)
                assert code or server.config(name).max_batch_size == 1
                still_loading += code == 0
            assert {entry.name for entry in server.index() if entry.ready} >= set(loaded), source
        triton.stop()
    print(f"{still_loading} capped and still loading")
    assert still_loading >= max(2, 0.6 * len(sources))
