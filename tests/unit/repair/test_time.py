"""How `repair` spends its time limit. The builds are scripted, and so is the clock."""

import pytest

from tests.support.repair_commands import network
from validator.core.results import ModelResult, Verdict
from validator.core.settings import Settings
from validator.engines.facts import Toolchain
from validator.engines.isolation import Stopped
from validator.repair import variants
from validator.repair.clock import Clock
from validator.repair.compiler import Compiler
from validator.repair.files import read_graph
from validator.repair.problem import Request, pose
from validator.repair.repair import repair
from validator.repair.trial import TrialResult, build_and_judge, rows_per_second
from validator.repository.onnx_file import graph_signature

STEP = 10
"""Seconds for a build, a verification or the timing."""


class ScriptedClock(Clock):
    elapsed = 0


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`is_right(trial, outputs)` stands for the compiler; `outputs` are the names of the variant's."""

    def run(limit, is_right):
        clock = ScriptedClock(limit)

        def call(function, *arguments, seconds, stop):
            if function not in (build_and_judge, rows_per_second):
                return function(*arguments)
            for _ in range(STEP):
                if stop():
                    raise Stopped
                clock.elapsed += 1
            if function is rows_per_second:
                return [1.0] * len(arguments[2])
            (trial,) = arguments
            trial.plan.touch()
            signature = graph_signature(read_graph(trial.onnx_path).graph)
            right = is_right(trial, {spec.name for spec in signature.outputs})
            return TrialResult(ModelResult("net", "1", Verdict.HEALTHY if right else Verdict.WRONG, ""), signature, 0)

        monkeypatch.setattr(variants, "call_isolated", call)
        (tmp_path / "net.onnx").write_bytes(network())
        problem, compiler = pose(Request(tmp_path / "net.onnx", 8), Settings()), Compiler(Toolchain(*"abc"), None, (0,))
        builder = variants.VariantBuilder(problem, compiler, tmp_path, clock, 1, lambda _: None)
        return repair(builder, tmp_path / "out").to_json(builder)

    return run


def test_with_no_engine_to_verify_the_search_takes_the_whole_limit(run):
    report = run(6 * STEP, lambda *_: False)
    assert (report["status"], report["stopped"], len(report["attempts"])) == ("unrepaired", "time limit", 6)


def test_once_an_engine_is_right_time_is_kept_to_verify_it(run):
    report = run(5 * STEP, lambda _, outputs: {"a", "c"} <= outputs)
    assert (report["status"], report["stopped"], report["marked_tensors"]) == ("repaired", "time limit", ["a", "c"])


def test_an_engine_found_late_is_verified_and_not_timed(run):
    report = run(4 * STEP, lambda _, outputs: {"a", "c"} <= outputs)
    assert (report["status"], report["rows_per_second"]) == ("repaired", None)


def test_the_search_goes_on_when_its_best_engines_fail_on_fresh_inputs(run):
    def is_right(trial, outputs):
        return trial.problem.options.optimization_level == 2 or (
            "b" in outputs and not trial.problem.settings.all_sizes
        )

    report = run(100 * STEP, is_right)
    assert (report["status"], report["change"]) == ("repaired", "optimisation level 2")
    assert {attempt["change"]: attempt["outcome"] for attempt in report["attempts"]}["output b"] == "wrong"
