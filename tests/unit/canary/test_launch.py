import signal
from pathlib import Path

import pytest

from validator.canary.container import device_requests, require_local_engine
from validator.canary.launch import Launch, Volume, parse_gpus, parse_variables, parse_volume
from validator.core.errors import UsageError
from validator.core.processes import exit_on_signals, signals_held


@pytest.mark.parametrize(
    ("text", "expected"),
    [("all", [(-1, [])]), ("none", []), ("1", [(0, ["1"])]), ('"device=0,GPU-3f"', [(0, ["0", "GPU-3f"])])],
)
def test_the_choice_of_gpu_reaches_docker(text, expected):
    assert [(request.count, request.device_ids) for request in device_requests(parse_gpus(text))] == expected


def test_volumes_are_read_only_unless_asked(tmp_path, repository):
    (tmp_path / "cache").mkdir()
    assert parse_volume(f"{tmp_path}:/plugins", repository) == Volume(tmp_path, "/plugins", read_only=True)
    assert not parse_volume(f"{tmp_path}/cache:/cache:rw", repository).read_only
    with pytest.raises(UsageError, match="write into the repository"):
        parse_volume(f"{tmp_path}:/all:rw", repository)


def test_a_bare_variable_takes_its_value_from_here(monkeypatch):
    monkeypatch.setenv("TOKEN", "t")
    assert parse_variables(["TOKEN", "A=b=c", "EMPTY="]) == {"TOKEN": "t", "A": "b=c", "EMPTY": ""}


@pytest.mark.parametrize("words", [("--model-config-name=h100",), ("--model-config-name", "h100")])
def test_finds_a_flag_of_tritons(words):
    assert Launch(command=("tritonserver", *words)).flag_value("--model-config-name") == "h100"


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ((), None),
        (("--backend-config=default-max-batch-size=16", "--backend-config=python,a=b"), 16),
        (("--backend-config", "onnxruntime,default-max-batch-size=8", "--backend-config=default-max-batch-size=2"), 8),
        (("--backend-config=openvino,default-max-batch-size=8",), None),
    ],
)
def test_finds_the_limit_that_triton_would_fill_in(words, limit):
    assert Launch(image="i", arguments=words).default_max_batch_size == limit


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: Launch(), "give either"),
        (lambda: Launch(image="i", command=("t",)), "give either"),
        (lambda: Launch(command=("t",), network="host"), "need --image"),
        (lambda: Launch(image="i", arguments=("--allow-sagemaker=true",)), "open the throwaway"),
        (lambda: parse_gpus("first"), "nvidia-smi"),
        (lambda: parse_variables(["CANARY_UNSET_VARIABLE"]), "NAME=VALUE"),
        (lambda: parse_volume("plugins", Path()), "SOURCE:/TARGET"),
        (lambda: parse_volume("/no/such/folder:/p", Path()), "does not exist"),
        # Only the text is looked at: nothing connects.
        (lambda: require_local_engine("ssh://builder.invalid"), "another machine"),
    ],
)
def test_bad_flags_are_explained(attempt, message):
    with pytest.raises(UsageError, match=message):
        attempt()


def test_a_signal_waits_for_a_held_step_and_a_second_spares_the_clean_up():
    done = []
    with pytest.raises(SystemExit) as exit_, exit_on_signals():
        try:
            with signals_held():
                signal.raise_signal(signal.SIGTERM)
                done.append("step")
            done.append("next step")
        finally:
            signal.raise_signal(signal.SIGINT)
            done.append("clean-up")
    assert (done, exit_.value.code) == (["step", "clean-up"], 143)
