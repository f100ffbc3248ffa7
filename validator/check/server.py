"""Check the models that a Triton serves. Nothing here changes a repository."""

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path

from validator.check.engine import ALL_SIZES, check_engine
from validator.check.options import USUAL, CheckOptions, ProbeEvent, ignore, new_seed
from validator.check.related import settled_by_other_versions, with_blame, with_coverage
from validator.core.advice import repair_command, software_versions
from validator.core.errors import InferenceError, TritonError, TritonTimeout, TritonUnreachable, ValidatorError
from validator.core.memory import request_byte_limit
from validator.core.results import GapKind, ModelResult, Report, Verdict
from validator.core.settings import Settings
from validator.core.tensors import VARIABLE
from validator.inputs.remembered import Recall
from validator.inputs.warmup import read_warmup
from validator.repository.baselines import named_baseline, own_baseline
from validator.repository.config import ModelConfig, config_path, read_content
from validator.repository.config.marks import former_limit
from validator.repository.config.splitting import own_name
from validator.repository.config.traits import (
    builds_on_demand,
    declared_profile,
    instance_count,
    is_ensemble,
    is_plan,
    profile_of_sizes,
    signature_of,
    uses_tensorrt,
)
from validator.repository.files import engine_files, engine_sha256, model_folder, open_repositories
from validator.runners.base import Reference
from validator.runners.cached import AnswerCache
from validator.runners.clients import ClientMemory
from validator.runners.pipeline import PipelineRunner
from validator.runners.references import beside_pipeline, open_reference
from validator.runners.stage import as_inference_errors
from validator.runners.triton import TritonRunner
from validator.state.answers import AnswerFile, Identity
from validator.state.history.recorder import Archive, Recorder
from validator.triton.loading import Loader
from validator.triton.served import ServedModel, discover, warn_of_unknown_models
from validator.triton.server import TritonServer

_PROGRESS_SECONDS = 10


def describe_step(step: ProbeEvent) -> str:
    return f"{step.name} v{step.version}: batch {step.size}, {step.rows_sent} rows sent"


def progress_lines(
    say: Callable[[str], None], clock: Callable[[], float] = time.monotonic
) -> Callable[[ProbeEvent], None]:
    """An `on_step` for logs: a line now and then, and none in a short run."""
    started = said = clock()

    def on_step(step: ProbeEvent) -> None:
        nonlocal said
        if (now := clock()) - said >= _PROGRESS_SECONDS:
            said = now
            say(f"still checking after {now - started:.0f} s; {describe_step(step)}")

    return on_step


_WOULD_REBUILD = (
    "It was not probed, since a new shape would make ONNX Runtime rebuild its TensorRT engine{} while clients wait. "
    "Declare `trt_profile_min_shapes`, `_opt_shapes` and `_max_shapes` for every input in its config, "
    "set `allow_rebuild: true`, or use `canary`"
)
_HANGS = "It did not answer in time, though Triton does. It hangs or is overloaded; if it is only slow, raise `timeout`"
_WOULD_SPOIL = "It was not probed again, since a probe could put a client's request into a batch that is known wrong"


def check_server(
    settings: Settings,
    on_step: Callable[[ProbeEvent], None] = ignore,
    options: CheckOptions = USUAL,
    archive: Archive | None = None,
) -> Report:
    """One pass over the models as they are served now. If Triton goes away, the results so far are kept.

    `archive` tells earlier probes from clients' requests. With it, a batch fault also says whom its cap would hit.
    """
    open_repositories(settings)
    if settings.seed is None:
        settings = settings.model_copy(update={"seed": new_seed()})
    results: list[ModelResult] = []
    report = Report((), settings.triton, named=tuple(name for name in settings.model if name not in settings.exclude))
    with TritonServer(settings) as server:
        try:
            report = replace(report, versions=software_versions(server.version()))
            results += Loader(server, settings).load_new(server.index()) if settings.load else ()
            index = server.index()
            warn_of_unknown_models(settings, index)
            inventory, failed = discover(server, settings, index), {result.name for result in results}
            results += (result for result in inventory.settled if result.name not in failed)
            options = replace(options, on_step=on_step)
            recorder = Recorder(server, archive) if archive else None
            for model in sorted(inventory.targets, key=lambda model: bool(model.members)):
                results.append(_check_recorded(server, settings, model, options, recorder))
                options.on_result(results[-1])
                if results[-1].verdict.faulty and model.members:
                    engines = {
                        each.name: _own_verdict(server, settings, each, options, recorder, results)
                        for each in model.engines
                    }
                    results[-1] = with_blame(results[-1], engines)
            served = {entry.name for entry in index if entry.ready and own_name(entry.name) == entry.name}
            report = replace(report, left_out=tuple(sorted(served - {result.name for result in results})))
        except TritonError as error:
            report = replace(report, error=str(error))
    return replace(report, models=tuple(sorted(results, key=lambda result: (result.name, int(result.version or 0)))))


def _own_verdict(
    server: TritonServer,
    settings: Settings,
    member: ServedModel,
    options: CheckOptions,
    recorder: Recorder | None,
    known: Sequence[ModelResult],
) -> ModelResult | None:
    """A member that `--model` left out is checked too, but only to place the fault."""
    own = next((result for result in known if (result.name, result.version) == member.key), None)
    if own or member.name in settings.exclude:
        return own
    return _check_recorded(server, settings, member, options, recorder)


def _check_recorded(
    server: TritonServer, settings: Settings, model: ServedModel, options: CheckOptions, recorder: Recorder | None
) -> ModelResult:
    if recorder is None:
        return check_model(server, settings, model, options)

    def on_step(step: ProbeEvent) -> None:
        recorder.read_probed()
        options.on_step(step)

    for part in (model, *model.engines):
        recorder.read(part.name)
    result = check_model(
        server, settings, model, replace(options, on_step=on_step, recall=_own_answers(settings, model))
    )
    with suppress(TritonUnreachable):  # The verdict is worth more.
        # A fault may be too rare for one check to show, so only the sidecar's word clears an engine.
        recorder.judge(result, uses_tensorrt(model.config), may_clear=False)
        recorder.save_probed()
        if result.cap and not result.is_pipeline:
            result = replace(result, cap_impact=recorder.impact(model.name, result.cap))
    return result


def _own_answers(settings: Settings, model: ServedModel) -> Recall | None:
    """Those that a sidecar remembers of this very engine, so that `check` does not contradict its alert."""
    files = engine_files(model_folder(settings.repository, model.config.name), model.config, model.version)
    recall = AnswerFile(settings, model.name).read().recall(Identity(model.version, engine_sha256(files)))
    return recall if recall.is_own else None


def check_model(
    server: TritonServer,
    settings: Settings,
    model: ServedModel,
    options: CheckOptions = USUAL,
    *,
    as_name: str | None = None,
    reference: Reference | None = None,
    use_reference: bool = True,
    cache: AnswerCache | None = None,
    clients: Mapping[tuple[str, str], ClientMemory] | None = None,
    known_wrong: bool = False,
) -> ModelResult:
    """Raises only if all of Triton is unreachable. `as_name` is the model that a private copy stands for.

    `known_wrong` says that batches within the served limit are already known to be wrong. `clients` is what
    earlier checks saw of the model's clients, or of its members'.
    """
    name, config, version = as_name or model.name, model.config, model.version
    folder = model_folder(settings.repository, name)
    files = engine_files(folder, config, version)
    if own_name(config.name) != config.name:  # Behind a splitter runs a copy, which a deployment does not replace.
        copies = engine_files(model_folder(settings.repository, config.name), config, version)
        files = files if engine_sha256(files) == engine_sha256(copies) else copies
    sha256 = engine_sha256(files)
    undecided = ModelResult(name, version, Verdict.INCONCLUSIVE, "", max_batch_size=config.max_batch_size)
    undecided = replace(undecided, engine_sha256=sha256, started_at=time.time(), finished_at=time.time())
    undecided = replace(undecided, is_pipeline=is_ensemble(config))
    unprobed = undecided.leaving(ALL_SIZES, kind=GapKind.BATCHES)
    profile, only_sizes = (declared_profile(config) if builds_on_demand(config) else None) or {}, None
    for part in () if settings.for_model(name).allow_rebuild else (model, *model.members):
        may_rebuild = builds_on_demand(part.config) and declared_profile(part.config) is None
        if may_rebuild and part is model and (only_sizes := _sizes_run(server, model)):
            profile = profile_of_sizes(config, only_sizes)
        elif may_rebuild and (part is model or not settings.for_model(part.name).allow_rebuild):
            where = f" for its member {part.name}" * (part is not model)
            return replace(unprobed, summary=_WOULD_REBUILD.format(where))
    full_batch_fits = all(highest[0] >= config.max_batch_size for _, highest in profile.values())
    guard_bytes = request_byte_limit(settings.max_request_bytes) if full_batch_fits else 0
    memory = (clients or {}).get(model.key) or ClientMemory()
    pipeline = PipelineRunner(server, model, clients or {}) if undecided.is_pipeline else None
    runner = pipeline or TritonRunner(server, config, version, guard_bytes, memory, options.settles_cap)
    instances = max(instance_count(part.config) for part in (model, *model.members))
    options = replace(options, instances=instances, profile=profile, only_sizes=only_sizes, is_plan=is_plan(config))
    warmup = read_warmup(config, folder)
    try:
        if use_reference and not (reference or options.on_recorded):
            named = settings.baseline and named_baseline(settings, name, version, server.versions(name))
            options = replace(options, baseline=named or own_baseline(settings, name, version))
            use_reference = not named
        # A probe that joins a client's request could make a batch that is wrong, or larger than any so far.
        is_delicate = known_wrong or bool(only_sizes and not full_batch_fits)
        if runner.has_clients_to_join(look_closely=is_delicate) and is_delicate:
            return replace(unprobed, summary=_WOULD_SPOIL if known_wrong else _WOULD_REBUILD.format(""))
        given = reference or not use_reference
        with nullcontext(reference) if given else open_reference(server, settings, name, version, cache) as opened:
            trusted = beside_pipeline(opened, server, pipeline) if pipeline else opened
            result = check_engine(name, version, signature_of(config), runner, trusted, settings, options, warmup)
    except TritonUnreachable as error:
        server.version()  # Raises in turn, unless only this model hangs.
        why = _HANGS if isinstance(error, TritonTimeout) else str(error)
        return replace(undecided, summary=why, errored=True, finished_at=time.time())
    if runner.was_reloaded() or engine_sha256(files) != sha256:
        # Answers from two engines say nothing about either.
        reason = "It was reloaded or replaced during the check; check it again"
        undecided = replace(undecided, summary=reason, engine_sha256=None, finished_at=result.finished_at)
        return replace(undecided, seed=result.seed, rows_sent=result.rows_sent, busy_seconds=result.busy_seconds)
    result = settled_by_other_versions(server, config.name, result)
    result = replace(result, engine_path=files[0] if len(files) == 1 else None, engine_sha256=sha256)
    result = with_coverage(result, pipeline, settings.models.get(name)) if pipeline else result
    result = result.under_cap(_former_limit(config, folder, settings))
    next_step = repair_command(result, settings.for_model(name).precision, settings.model_config_name)
    return replace(result, next_step=next_step)


def _sizes_run(server: TritonServer, model: ServedModel) -> frozenset[int] | None:
    """If only its batch can vary. ONNX Runtime has an engine for those already."""
    if not model.config.max_batch_size or any(VARIABLE in tensor.dims for tensor in model.config.input):
        return None
    with suppress(InferenceError), as_inference_errors():
        return frozenset(server.statistics(*model.key)[0].executions_by_size) or None
    return None


def _former_limit(config: ModelConfig, folder: Path | None, settings: Settings) -> int:
    with suppress(ValidatorError):
        return former_limit(config, read_content(config_path(folder, settings.model_config_name)) if folder else None)
    return 0
