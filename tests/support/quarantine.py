"""Repositories, clients and shortcuts for the quarantine tests."""

import threading
from contextlib import contextmanager, nullcontext

import numpy as np
import tritonclient.grpc
from click.testing import CliRunner

from tests.support.product import client_infer
from validator.check.server import check_model
from validator.cli.main import cli
from validator.core.errors import ValidatorError
from validator.core.files import file_sha256
from validator.core.results import ModelResult, Verdict
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_config, toy_onnx, write_model
from validator.repository.config import read_config
from validator.serve.controller import QuarantineController
from validator.serve.loads import LoadTracker
from validator.serve.model_check import ModelCheck
from validator.serve.schedule import Job
from validator.serve.verdicts import VerdictTable
from validator.state.failures import failures_in
from validator.state.record import EngineRecord
from validator.triton.server import TritonServer

CACHE = "--cache-config=local,size=1048576"
LOAD_ALL = "--load-model=*"
FAULTY = StandIn(toy_onnx(), faults=(Fault(),))
HEALTHY = StandIn(toy_onnx())
EVERY_TRAP = """dynamic_batching { preferred_batch_size: [4, 8] }  # tuned
response_cache { enable: true }
model_warmup [{
  name: "w" batch_size: 8
  inputs { key: "x" value { data_type: TYPE_FP32 dims: [64] zero_data: true } }
}]
optimization { cuda { graphs: true graph_spec [{ batch_size: 1 }, { batch_size: 8 }] } }"""


class SteppedSidecar(QuarantineController):
    """The controller of `serve`, with the test in the worker's place."""

    def __init__(self, settings):
        self.settings, self.server = settings, TritonServer(settings)
        self.loads = LoadTracker(self.server, settings)
        super().__init__(settings, self.server, self.loads)
        self.verdicts = VerdictTable(self.loads, self.table)

    def look(self):
        again = self.sync_changed(self.server.index())
        self._follow_loads()
        return again

    def observe(self, name, results):
        """Act on these results, and return what is then published."""
        self.add_check(name, results)
        self.sync(name)
        self.try_private_copy(name, results, lambda copy: self._probe(copy, name))
        return self.table.describe(name, results)

    def check(self, name="m"):
        """A real check of every served version. Returns what is then published of the newest."""
        self._follow_loads()
        self.verdicts.histories.clear()
        self.take(Job(name, routine=False))
        self.loads.recount()
        return self.table.describe(name, [history.checked for history in self.verdicts.histories.values()])[-1]

    def take(self, job):
        """Returns whether the model can wait for a whole interval."""
        parts = self.settings, self.server, self, self.loads, RaisingErrorLog()
        check = ModelCheck(*parts, self.verdicts, job, lambda _: None, nullcontext())
        return check.conclude(check.probe(), {}, lambda: None)

    def _follow_loads(self):
        index, statistics = self.server.look()
        self.loads.count(statistics)
        self.loads.look(index)

    def _probe(self, model, name):
        return check_model(self.server, self.settings, model, as_name=name)


class RaisingErrorLog:
    def shield(self, task):
        return nullcontext()


def ensemble_config(*members, limit=8, extra=""):
    tensors = ["x", *(f"t{index}" for index in range(len(members) - 1)), "y"]
    steps = ",\n".join(
        f'  {{ model_name: "{member}" model_version: -1 input_map {{ key: "x" value: "{tensors[index]}" }}'
        f' output_map {{ key: "y" value: "{tensors[index + 1]}" }} }}'
        for index, member in enumerate(members)
    )
    head = "".join(toy_config(limit, platform="ensemble").splitlines(keepends=True)[:4])
    return f"{head}ensemble_scheduling {{ step [\n{steps}\n] }}\n{extra}"


def write_ensemble(repository, name, *members, **options):
    (repository / name / "1").mkdir(parents=True, exist_ok=True)
    (repository / name / "config.pbtxt").write_text(ensemble_config(*members, **options))


def write_nested(repository, standin=FAULTY):
    """outer holds inner holds m."""
    write_model(repository, "m", standin, toy_config(extra=EVERY_TRAP))
    write_ensemble(repository, "inner", "m")
    write_ensemble(repository, "outer", "inner", extra="response_cache { enable: true }\n")


def tree(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def on_disk(repository, *names):
    return [read_config(repository / name / "config.pbtxt").max_batch_size for name in names]


def served(server, *names):
    return [server.config(name).max_batch_size for name in names]


def command(*arguments):
    """The command line in this process, which saves a second of imports. Returns (exit code, output)."""
    result = CliRunner().invoke(cli, list(map(str, arguments)), standalone_mode=False)
    if isinstance(result.exception, ValidatorError):
        return result.exception.exit_code, f"{result.output}{result.exception}"
    if result.exception:
        raise result.exception
    return result.return_value, result.output


def result(repository, name="m", verdict=Verdict.BATCH_DIVERGENT, limit=8, safe=1, version="1"):
    """What a check of the engine now on disk might have found."""
    return ModelResult(
        name,
        version,
        verdict,
        "batch 2 is off by 0.93" if verdict.faulty else "all is well",
        safe_batch_size=safe if verdict.faulty else limit,
        max_batch_size=limit,
        sizes_confirmed=tuple(range(1, limit + 1)),
        engine_sha256=file_sha256(repository / name / version / "model.plan") if repository else None,
        batch_divergence=0.93 if verdict.faulty else 0.0,
    )


def engine_record(key, result, since=0, **more):
    return EngineRecord(key, result.version, result.engine_sha256, since, tuple(failures_in(result)), **more)


def is_right(triton, model, size):
    x = np.random.default_rng().standard_normal((size, 64))
    with tritonclient.grpc.InferenceServerClient(triton.address) as client:
        alone = np.concatenate([client_infer(client, model, row[None]) for row in x])
        return np.allclose(client_infer(client, model, x), alone, atol=1e-4)


@contextmanager
def losing_no_request(triton, *models, rows=1):
    """A client for each model sends requests throughout."""
    stop, answered, errors = threading.Event(), dict.fromkeys(models, 0), []

    def send(model):
        with tritonclient.grpc.InferenceServerClient(triton.address) as client:
            while not stop.wait(0.003):
                try:
                    client_infer(client, model, np.random.default_rng().standard_normal((rows, 64)))
                    answered[model] += 1
                except tritonclient.grpc.InferenceServerException as error:
                    errors.append(f"{model}: {error}")

    threads = [threading.Thread(target=send, args=(model,)) for model in models]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    assert errors == []
    assert all(answered.values())
