"""Everything about a model repository that can be known with no server."""

from collections.abc import Collection
from typing import NamedTuple

from validator.core.paths import shown
from validator.core.settings import Settings
from validator.lint import layout, onnx_files, scheduling
from validator.lint.ensembles import check_ensemble_graph, check_members
from validator.lint.findings import Caution, Error, Finding, Problems
from validator.lint.layout import Repository, read_repository, unreadable
from validator.lint.onnx_files import check_accelerators
from validator.lint.plans import check_plan_versions, check_plans
from validator.lint.releases import check_numbers, check_release
from validator.lint.scheduling import check_sequences
from validator.lint.settings_file import check_named_files, check_names
from validator.lint.tensors import check_labels, check_tensors
from validator.lint.warmup import check_warmup
from validator.repository.buckets.files import refresh
from validator.repository.config.splitting import engine_behind, own_name
from validator.repository.folder import ModelFolder

__all__ = ["Finding", "Repository", "lint", "read_repository"]


class _Server(NamedTuple):
    release: str | None
    default_limit: int
    version_compatible: bool


def lint(
    repository: Repository,
    settings: Settings,
    release: str | None = None,
    only: Collection[str] | None = None,
    default_max_batch_size: int | None = None,
    version_compatible: bool = True,
) -> list[Finding]:
    """With no `release`, what only some releases refuse is a warning.

    `version_compatible` is false if the server is known to lack that setting of the TensorRT backend.
    """
    if not repository.models:
        message = f"{shown(repository.path)} holds no model folder, so nothing was checked; is it the right path?"
        return [Finding.of("", Caution.EMPTY_REPOSITORY, message)]
    refresh(settings.reference_paths, settings.bucket_cache_size, retry=True)
    settings = settings.model_copy(update={"repository": (repository.path,)})
    findings = [finding for finding in repository.unread if only is None or finding.model in only]
    findings += (*check_names(repository, settings), *check_named_files(repository, settings, only))
    default_limit = onnx_files.DEFAULT_MAX_BATCH_SIZE if default_max_batch_size is None else default_max_batch_size
    server = _Server(release, default_limit, version_compatible)
    for name, model in repository.models.items():
        if model and (only is None or name in only):
            try:
                problems = _check_folder(model, repository, settings, server)
                findings.extend(Finding.of(name, *problem) for problem in problems)
            except OSError as error:
                findings.append(unreadable(name, error))
    return sorted(dict.fromkeys(findings), key=lambda finding: (finding.model, not finding.is_error))


def _check_folder(model: ModelFolder, repository: Repository, settings: Settings, server: _Server) -> Problems:
    problems, engine = _check(model, repository, settings, server), engine_behind(model.written)
    # The halves of a split are our work, so only what would stop Triton concerns the user.
    is_half = engine or own_name(model.name) != model.name
    yield from (problem for problem in problems if not is_half or isinstance(problem[0], Error))
    if capped := repository.rejoined(model):
        # Not at the original limit, which may need a profile that the cap has dropped.
        yield from _check(capped, repository, settings, server)
    elif engine:
        yield (
            Error.SPLIT_ENGINE,
            (
                f"it is split, and its second model, {engine!r}, is missing or has no readable config, "
                "so every request fails; put that folder back, or release the quarantine"
            ),
        )


def _check(model: ModelFolder, repository: Repository, settings: Settings, server: _Server) -> Problems:
    if layout.is_stray(model):
        yield (
            Error.STRAY_FOLDER,
            (
                "it has no config.pbtxt and no version folder, but Triton takes every folder for a model, "
                "hidden ones too; move it out of the repository, or complete it"
            ),
        )
        return
    yield from check_numbers(model)
    yield from layout.check_name(model)
    yield from layout.check_backend(model)
    yield from layout.check_versions(model)
    yield from layout.check_model_files(model)
    yield from layout.check_other_files(model)
    yield from check_labels(model, server.release)
    yield from check_release(model, server.release)
    yield from check_tensors(model)
    yield from scheduling.check_batch_sizes(model)
    yield from scheduling.check_scheduler(model)
    yield from scheduling.check_instance_groups(model)
    yield from check_sequences(model)
    yield from check_warmup(model)
    yield from check_ensemble_graph(model)
    members = filter(None, map(repository.models.get, repository.members[model.name]))
    completed = {member.name: onnx_files.completed_from_onnx(member, server.default_limit) for member in members}
    yield from check_members(model, {**repository.models, **completed}, repository.members)
    yield from onnx_files.check_served_onnx(model, server.release)
    yield from onnx_files.check_reference(model, repository.models, settings)
    yield from check_accelerators(model, server.release)
    yield from check_plan_versions(model, server.release, server.version_compatible)
    yield from check_plans(model)
