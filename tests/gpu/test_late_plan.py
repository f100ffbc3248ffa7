"""Real engines whose plan changed after their config, or that have no reference. `-s` shows the figures."""

import os
import shutil

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from benchmarks.settling import follow
from tests.support.clients import limit, staying_ready
from tests.support.product import connect
from tests.support.real_engines import LIMIT, NAME, deploy, restore, samples_of, warm
from validator import check_triton
from validator.demo.examples import LOCAL_TRITON_ARGUMENTS
from validator.demo.local_sidecar import LocalSidecar

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("faulty_compiler"), pytest.mark.timeout(600)]


def test_the_served_plan_is_known_again_and_capped(exported, start_triton, tmp_path, tensorrt):
    deploy(tmp_path / "pristine", source := exported(NAME))
    samples, triton = samples_of(source, 4), start_triton("explicit", *LOCAL_TRITON_ARGUMENTS)
    with connect(triton) as server:
        for number, is_late in enumerate((False, True) * 2):
            restore(triton, server, tmp_path / "pristine" / NAME, reference=True)
            warm(triton, NAME, samples, seconds=10)
            os.utime(triton.repository / NAME / ("1/model.plan" if is_late else "config.pbtxt"))
            flags = ["--repository", triton.repository]
            with staying_ready(triton), LocalSidecar(triton.address, tmp_path / f"serve-{number}", flags) as sidecar:
                course = follow(sidecar, server, NAME, LIMIT, 60)
            compared = "triton-validator-copy-" in (sidecar.state_dir / "audit.jsonl").read_text()
            print(f"{tensorrt}: plans compared: {compared}; capped after {course.contained_after(1)} s", flush=True)
            assert (course.verdict, course.limit, compared) == ("batch_divergent", 1, is_late), sidecar.log()


def test_a_plan_with_other_weights_is_not_deployed(exported, repository, start_triton, tmp_path):
    deploy(repository, source := exported(name := "encoder_block.fp32"))
    retrained = onnx.load(source)
    for weights in (each for each in retrained.graph.initializer if each.data_type == onnx.TensorProto.FLOAT):
        weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights) * np.float32(1.5), weights.name))
    onnx.save(retrained, tmp_path / source.name)
    deploy(tmp_path / "other", tmp_path / source.name)
    triton = start_triton("explicit", "--load-model=*", *LOCAL_TRITON_ARGUMENTS)
    shutil.copy(tmp_path / "other" / name / "1/model.plan", repository / name / "1/model.plan")
    with staying_ready(triton), LocalSidecar(triton.address, tmp_path / "serve", ["--repository", repository]) as serve:
        serve.wait_for(lambda: "another engine" in serve.log(), 120)
    assert limit(triton, name) == LIMIT


def test_real_batch_faults_show_their_side_without_a_reference(exported, repository, start_triton):
    names = ("encoder_block.fp32", "perceptron.fp32", "perceptron.fp16", NAME)
    for name in names:
        deploy(repository, exported(name))
    triton = start_triton("explicit", "--load-model=*", *LOCAL_TRITON_ARGUMENTS)
    for name in names[1:]:
        if "fp32" in name:
            warm(triton, name, samples_of(exported(name), 4), seconds=10)
    report = check_triton(triton.address)
    for result in report.models:
        print(f"{result.name}: {result.verdict}, unproven: {result.unproven}; {result.reason}")
    assert [(report[name].verdict, report[name].unproven) for name in (names[0], NAME)] == [
        ("batch_divergent", False)
    ] * 2
