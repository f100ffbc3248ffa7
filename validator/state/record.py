"""The values in the state folder. Field names are the stored format: add to them, with a default, but keep them."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from validator.core.paths import identity_of, shown
from validator.core.results import ModelResult
from validator.state.failures import Failure, worst

FORMAT = 2
COPY_NAME = "triton-validator-fallback.onnx"
"""For an ONNX source that does not lie beside the plan."""

Kind = Literal["cap", "split", "fallback", "rollback", "unload", "uncache"]
"""`uncache` is what a release leaves while response caches may hold the faulty engine's answers."""
LIMITING: tuple[Kind, ...] = ("cap", "split")
"""These keep the engine in service, below the sizes at which it is wrong."""
Stale = tuple[tuple[str, str], ...]
"""What may have a faulty engine's answers in the response cache, each as a version and a model."""
Phase = Literal["held", "released", "forced"]
Effect = Literal["served", "pending", "not_loaded"]


@dataclass(frozen=True)
class Mitigation:
    """What is done to a model."""

    action: Kind
    limit: int = 0
    """The cap, or 0 for none."""
    dropped_profiles: tuple[str, ...] = ()
    onnx_name: str = ""
    """The file in each version folder that a fallback serves."""
    filled_in: str = ""
    """As config text: what the TensorRT backend filled in, and the backend that takes its place would not."""
    second_name: str = ""
    """Under which a split serves the engine."""
    engines: tuple[str, ...] = ()
    """Those that a split or a rollback serves, each as VERSION:HASH."""
    pinned: bool = True
    """The splitter can be loaded as no other version than those."""
    stale: Stale = ()
    barred: tuple[str, ...] = ()
    """The engines that a rollback keeps out of service, each as VERSION:HASH."""

    @property
    def hashes(self) -> dict[str, str]:
        return _by_version(self.engines)

    @property
    def barred_hashes(self) -> dict[str, str]:
        return _by_version(self.barred)

    @property
    def stale_models(self) -> list[str]:
        return sorted({model for _, model in self.stale})

    def allows(self, max_batch_size: int) -> bool:
        """A limit of 0 caps nothing."""
        return 0 < max_batch_size <= self.limit

    @property
    def needs_files(self) -> bool:
        """Its config is no use alone, and may stop Triton from starting, so no patch may carry it."""
        return self.action in ("split", "rollback") or self.onnx_name == COPY_NAME

    def __str__(self) -> str:
        if self.action == "rollback" and self.engines:
            return f"rollback to version {[*self.hashes][-1]}"
        return f"{self.action} at {self.limit}" if self.limit and self.action in LIMITING else self.action


@dataclass(frozen=True)
class Key:
    """Which model, and where."""

    model: str
    repository: str
    """The one that holds the model, or empty where none is mounted. A link is kept, since it may be repointed."""
    triton: str
    repositories: tuple[str, ...] = ()
    """All that were searched for ensembles."""
    config_name: str | None = None

    @property
    def place(self) -> str:
        return shown(self.repository) or self.triton

    @property
    def identity(self) -> tuple[str, str]:
        return (identity_of(self.repository) if self.repository else self.triton), self.model

    def belongs_to(self, roots: Collection[str], triton: str | None) -> bool:
        """A state folder may serve several Tritons. A key is ours by its repository's identity, or else by address."""
        return self.identity[0] in roots if self.repository and roots else triton in (None, self.triton)


@dataclass(frozen=True)
class Desired:
    """Written by the policy or the operator."""

    wanted: Mitigation
    reason: str
    since: float
    by_hand: bool = False
    provisional: bool = False
    """The cap is an experiment, and is undone if the engine proves wrong under it too."""
    had_fault: bool = False
    """An engine of the model was known faulty meanwhile. A sound one may be held by hand, for other reasons."""
    phase: Phase = "held"
    """A `released` record goes once Triton serves the release. A `forced` one stays, to keep it released."""
    engines: tuple[str, ...] = ()
    """Hashes of the engines that this quarantine is about."""
    versions: tuple[str, ...] = ()
    """Those served when it was made or, after a forced release, then. They stand in where there are no hashes."""
    proven: tuple[str, ...] = ()
    """Hashes of the engines that a release has proof for, and so may deploy."""


@dataclass(frozen=True)
class Applied:
    """How far the work has come. Written by `reconcile`."""

    mitigation: Mitigation | None = None
    """What is enforced: `wanted`, unless `obstacle` says why not, or None once released."""
    earlier: Mitigation | None = None
    """What to go back to if Triton rejects the latest change."""
    trying: bool = False
    """Triton has not yet been seen to accept the latest change."""
    validated: str = ""
    """The fingerprint of the config for which `mitigation` was found safe."""
    original_limit: int = 0
    limit_was_filled_in: bool = False
    """By Triton, as the config had none."""
    obstacle: str = ""
    retry_at: float = 0.0
    changed_at: float = 0.0
    newest_file: float = 0.0
    """When the configs had last changed at our latest override, by the repository's clock."""
    reverts: int = 0
    copies: tuple[str, ...] = ()
    """ONNX files that we put into the repository."""
    second_folders: tuple[str, ...] = ()
    """Models that we put into the repository, for a split."""
    moved_out: Mapping[str, str] = field(default_factory=dict)
    """Model folders that we moved out of the repository, and where to."""
    private_copy: str = ""
    """The name under which one may be loaded."""
    masks: tuple[str, ...] = ()
    """Files of ours that may be hiding a model's changes from Triton."""
    explicit: bool = False
    """Triton took load calls when we last asked."""
    polled: bool = False
    """Triton was seen to follow one of our writes by itself."""
    by_override: bool = False
    """No file held the mitigation when it was last served, so a restart of Triton loses it."""


@dataclass(frozen=True)
class Status:
    """How one Triton was last seen, against the mitigation."""

    effect: Effect = "pending"
    detail: str = ""
    ensembles: tuple[str, ...] = ()
    """Those above the model that Triton was seen to serve."""
    proposal: Mapping[str, str] = field(default_factory=dict)
    """For each file that could not be written, its patch."""
    awaiting_check: bool = False
    """The engine may be a new one, so it is left alone until it has been checked."""
    folder_gone: bool = False
    """Triton serves a released split from memory, and no file can bring the engine back."""


@dataclass(frozen=True)
class Quarantine:
    key: Key
    desired: Desired
    applied: Applied = Applied()
    status: Status = Status()

    @property
    def model(self) -> str:
        return self.key.model

    @property
    def mitigation(self) -> Mitigation | None:
        return self.applied.mitigation

    @property
    def action(self) -> Kind | None:
        return self.mitigation.action if self.mitigation else None

    @property
    def barred(self) -> dict[str, str]:
        """By version, the hashes of the engines that it has rolled back."""
        return self.mitigation.barred_hashes if self.mitigation else {}

    @property
    def held(self) -> bool:
        return self.desired.phase == "held"

    @property
    def is_only_cache(self) -> bool:
        """The engine is released."""
        return self.held and self.desired.wanted.action == "uncache"

    @property
    def holds_engine(self) -> bool:
        return self.held and not self.is_only_cache

    @property
    def is_releasing(self) -> bool:
        return not self.held or (self.is_only_cache and bool(self.desired.proven))

    def with_desired(self, **changes: Any) -> Quarantine:
        return replace(self, desired=replace(self.desired, **changes))

    def with_applied(self, **changes: Any) -> Quarantine:
        return replace(self, applied=replace(self.applied, **changes))

    def with_status(self, **changes: Any) -> Quarantine:
        return replace(self, status=replace(self.status, **changes))


@dataclass(frozen=True)
class Inaction:
    """Why no quarantine is about a faulty engine."""

    why: str = ""
    action: Kind | None = None
    """What is called for."""
    patches: Mapping[str, str] = field(default_factory=dict)
    """In a dry run, for each file."""


@dataclass(frozen=True)
class EngineRecord:
    """What was seen wrong with one engine, whatever has been done about it."""

    key: Key
    version: str
    sha256: str | None
    since: float
    failures: tuple[Failure, ...] = ()
    """Never empty once stored."""
    current: bool = True
    """The engine was still deployed when last seen."""
    executions: Mapping[str, int] = field(default_factory=dict)
    """Triton's count for each batch size. With no hash, only its reset shows that another engine may be served."""
    counted_at: float = 0.0
    hash_in_doubt: bool = False
    """The plan may have been replaced after a load that nobody saw."""
    spoilt_cache: bool = False
    """A response cache may hold its answers, under its version."""
    inaction: Inaction = Inaction()
    rollback_to: str = ""
    """The version that a rollback would serve, if one would work."""

    @cached_property
    def result(self) -> ModelResult:
        """The verdict that stands."""
        result = worst(self.failures)
        result = result.without_files() if result.engine_sha256 and not self.sha256 else result
        return replace(result, version=self.version, engine_sha256=self.sha256)


@dataclass(frozen=True)
class Edit:
    """A config file before and after our change. None stands for no file."""

    path: str
    repository: str
    original: str | None
    written: str | None
    upstream: str | None = None
    """What someone else last deployed, if that had a change of ours."""

    @property
    def identity(self) -> tuple[str, str]:
        return file_identity(self.path, self.repository)


@dataclass(frozen=True)
class Intent:
    """The journal: the one write that may or may not have happened."""

    model: str
    why: str
    before: str | None
    edit: Edit


@dataclass(frozen=True)
class State:
    quarantines: tuple[Quarantine, ...] = ()
    edits: tuple[Edit, ...] = ()
    journal: Intent | None = None
    started: tuple[float, ...] = ()
    """When `serve` began each recent quarantine, for the rate limit."""
    restarts: Mapping[str, float] = field(default_factory=dict)
    engines: tuple[EngineRecord, ...] = ()


def _by_version(engines: Iterable[str]) -> dict[str, str]:
    return {version: sha256 for each in engines for version, _, sha256 in [each.partition(":")]}


def file_identity(path: str, repository: str) -> tuple[str, str]:
    """The same by any link to the repository."""
    return os.path.realpath(repository), os.path.relpath(path, repository)


def as_text(content: bytes | None) -> str | None:
    """Readable in JSON, and lossless whatever the encoding."""
    return None if content is None else content.decode(errors="surrogateescape")


def as_bytes(text: str | None) -> bytes | None:
    return None if text is None else text.encode(errors="surrogateescape")
