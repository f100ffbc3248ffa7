"""`--load`: load the TensorRT models and shadows that nobody has loaded yet."""

import contextlib
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from validator.core.errors import NotExplicit, TritonError, TritonUnreachable
from validator.core.files import Stamp, stamp
from validator.core.results import ModelResult, Verdict
from validator.core.settings import Settings
from validator.repository.files import can_shadow, model_folder, shadows_of
from validator.repository.folder import find_folder
from validator.triton.served import is_engine_on_disk
from validator.triton.server import IndexEntry, TritonServer

log = logging.getLogger(__name__)

_MODE_MEMORY_SECONDS = 30
"""Triton may come back in another control mode, so its refusal is not for ever."""

Files = dict[Path, Stamp | None]


@dataclass(frozen=True)
class _Failure:
    files: Files
    result: ModelResult


def _never(_name: str) -> bool:
    return False


class Loader:
    """Remembers failures and operators' unloads, which Triton forgets when it restarts."""

    def __init__(self, server: TritonServer, settings: Settings) -> None:
        self._server, self._settings = server, settings
        self._failures: dict[str, _Failure] = {}
        self._unloaded: set[str] = set()
        self._unanswered: set[str] = set()
        self._refused_at: float | None = None
        self.has_more = False
        """Whether the last call left engines for the next."""
        if not (settings.repository or settings.model):
            log.warning("--load cannot tell which unloaded models use TensorRT; give --repository or --model")

    def load_new(
        self, index: Sequence[IndexEntry], leave_alone: Callable[[str], bool] = _never, at_most: int | None = None
    ) -> tuple[ModelResult, ...]:
        """Load up to `at_most` engines, each after its shadow. Returns a result for every load that stands failed."""
        models: dict[str, list[IndexEntry]] = {}
        for entry in index:
            models.setdefault(entry.name, []).append(entry)
        self._remember(models)
        loadable = {name for name, entries in models.items() if self._may_load(name, entries) and not leave_alone(name)}
        engines = sorted(name for name in loadable if self._is_wanted(name))
        serving = [name for name, entries in models.items() if any(entry.ready for entry in entries)]
        self.has_more = len(engines[:at_most]) < len(engines)
        shadows = [shadow for name in (*serving, *engines[:at_most]) for shadow in self._shadows(name, loadable)]
        for name in dict.fromkeys((*shadows, *engines[:at_most])):
            if self._refused_at is not None and time.monotonic() - self._refused_at < _MODE_MEMORY_SECONDS:
                self.has_more = False
                break
            self._load(name)
        return tuple(failure.result for failure in self._failures.values())

    def _remember(self, models: Mapping[str, Sequence[IndexEntry]]) -> None:
        idle = {name for name, entries in models.items() if not any(entry.ready for entry in entries)}
        self._unloaded &= idle
        self._unanswered &= idle
        self._failures = {name: failure for name, failure in self._failures.items() if name in idle}
        for name in idle:
            failed = [entry for entry in models[name] if entry.state == "UNAVAILABLE" and not entry.unloaded]
            if not failed and any(entry.unloaded for entry in models[name]):
                self._unloaded.add(name)
            elif failed and name not in self._failures and self._is_wanted(name):
                self._fail(name, self._files(name), failed[-1].reason)

    def _may_load(self, name: str, entries: Sequence[IndexEntry]) -> bool:
        if name in self._unloaded or any(entry.state in ("READY", "LOADING", "UNLOADING") for entry in entries):
            return False
        if name in self._failures:
            return self._files(name) != self._failures[name].files
        return not any(entry.state for entry in entries)

    def _is_wanted(self, name: str) -> bool:
        if name in self._settings.exclude:
            return False
        if self._settings.model:
            return name in self._settings.model
        return is_engine_on_disk(self._settings, name)

    def _shadows(self, engine: str, loadable: set[str]) -> list[str]:
        if not loadable:
            return []
        shadows = shadows_of(self._settings, engine, lambda name: name in loadable and self._may_be_shadow(name))
        names = [name for name in shadows if name in loadable]
        return names if names and self._is_wanted(engine) else []

    def _may_be_shadow(self, name: str) -> bool:
        folder = find_folder(self._settings.repository, name, self._settings.model_config_name)
        return folder is None or can_shadow(folder.config)

    def _files(self, name: str) -> Files:
        folder = model_folder(self._settings.repository, name)
        files: Files = {}
        with contextlib.suppress(OSError):
            files.update((path, stamp(path)) for path in (folder.rglob("*") if folder else ()))
        return files

    def _load(self, name: str) -> None:
        files = self._files(name)
        try:
            self._server.load(name)
        except TritonUnreachable:
            # Once may be chance. A plan that crashes Triton must not be fed to it after every restart.
            if name in self._unanswered:
                self._fail(name, files, "Triton stopped answering during the load, twice")
            self._unanswered.add(name)
            raise
        except NotExplicit:
            if self._refused_at is None:
                log.warning("--load cannot load %s: Triton does not run with --model-control-mode=explicit", name)
            self._refused_at, self.has_more = time.monotonic(), False
        except TritonError as error:
            self._fail(name, files, str(error))
        else:
            self._failures.pop(name, None)
            log.info("%s: loaded", name)

    def _fail(self, name: str, files: Files, cause: str) -> None:
        reason = (
            f"Triton could not load it: {' '.join(cause.split())[:400]}. "
            "Triton's log has the details; the load is tried again when the model's files change"
        )
        log.warning("%s: %s", name, reason)
        now = time.time()
        result = ModelResult(name, "", Verdict.INCONCLUSIVE, reason, started_at=now, finished_at=now, errored=True)
        self._failures[name] = _Failure(files, result)
