"""Each model's episodes, in a small file of its own, so that saving one needs neither the lock nor the others."""

import hashlib
import json
import logging
import re
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from validator.core.errors import StorageError, UsageError
from validator.core.files import Stamp, require_outside, stamp
from validator.core.settings import Settings
from validator.core.stored import from_plain, to_plain
from validator.state.history.episode import Episode
from validator.state.history.format_1 import episode_from
from validator.state.history.recorder import Probes
from validator.state.keys import key_for
from validator.state.record import Key
from validator.state.store import Store

log = logging.getLogger(__name__)

_FOLDER = "history"
_NEWS = "history.changed"
"""A command replaces this file too, so that the sidecar need not look at every history."""
_FORMAT = 2
_MOST_FILES = 4096
_LATEST_TIME = 2e11
"""Before the year 9999, where dates end."""


@dataclass(frozen=True)
class ModelHistory:
    key: Key
    episodes: tuple[Episode, ...]
    probes: Probes | None = None
    """Those of the command that wrote this. None if the sidecar did."""
    format: int = _FORMAT


class HistoryFiles:
    """Statistics belong to one Triton, so unlike a quarantine a history is kept by address."""

    def __init__(self, settings: Settings, is_sidecar: bool = False, writes: bool = True) -> None:
        self._settings, self._is_sidecar, self._writes = settings, is_sidecar, writes
        self._store = Store(settings.state_dir)
        self._stamps: dict[str, Stamp | None] = {}
        self._news, self._news_stamp = self._store.folder / _NEWS, stamp(self._store.folder / _NEWS)
        self._problem = ""

    @staticmethod
    def for_check(settings: Settings) -> "HistoryFiles":
        """A check writes nothing unless it is told where."""
        return HistoryFiles(settings, writes="state_dir" in settings.model_fields_set)

    def read(self, model: str) -> Sequence[Episode]:
        history = self._read(model)
        return history.episodes if history else ()

    def others_probes(self, model: str) -> Probes | None:
        """While the sidecar runs, its account stands, since only it knows its own probes."""
        if not self._is_sidecar or stamp(self._path(model)) == self._stamps.get(model):
            return None
        history = self._read(model)
        return history.probes if history else None

    def awaits_probes(self) -> bool:
        return self._is_sidecar and self._store.is_locked()

    def has_news(self) -> bool:
        before, self._news_stamp = self._news_stamp, stamp(self._news)
        return self._is_sidecar and self._news_stamp != before

    def write(self, model: str, episodes: Sequence[Episode], probes: Probes) -> None:
        if not (self._writes and episodes):
            return
        history = ModelHistory(key_for(self._settings, model), tuple(episodes), None if self._is_sidecar else probes)
        path = self._path(model)
        try:
            require_outside("--state-dir", self._store.folder, self._settings.repository)
            if not path.exists():
                make_room(self._store.subfolder(_FOLDER))
            elif _is_newer(path):
                raise StorageError(f"{path} is from a newer triton-validator; upgrade this one")
            content = json.dumps(to_plain(history)).encode()
            temporary = path.with_suffix(f".{uuid.uuid4().hex[:8]}")
            self._store.replace_file(path, content, temporary)
            if not self._is_sidecar:
                self._store.replace_file(self._news, b"", temporary)
            self._stamps[model], self._problem = stamp(path), ""
        except (StorageError, UsageError) as error:
            if str(error) != self._problem:
                log.warning("`incident` will lack its counts: %s", error)
            self._problem = str(error)

    def _read(self, model: str) -> ModelHistory | None:
        self._stamps[model] = stamp(self._path(model))
        return _decoded(self._path(model))

    def _path(self, model: str) -> Path:
        return self._store.folder / _FOLDER / f"{file_stem(model, self._settings.triton)}.json"


def histories(state_dir: Path, model: str) -> Iterator[ModelHistory]:
    """One for each Triton."""
    return filter(None, map(_decoded, sorted((state_dir / _FOLDER).glob(f"{file_stem(model)}.json"))))


def file_stem(model: str, triton: str | None = None) -> str:
    """With no Triton, a pattern for all."""
    return f"{_digest(model)}-{_digest(same_triton(triton)) if triton else '*'}"


def same_triton(address: str) -> str:
    return re.sub(r"^(localhost|\[::1\]):", "127.0.0.1:", address)


def _decoded(path: Path) -> ModelHistory | None:
    try:
        fields = json.loads(path.read_bytes(), object_hook=_in_range)
        if fields["format"] > _FORMAT:
            raise ValueError(f"it is in format {fields['format']}, from a newer triton-validator")
        if fields["format"] == 1:
            history = from_plain(ModelHistory, {**fields, "episodes": []})
            history = replace(history, episodes=tuple(map(episode_from, fields["episodes"])))
        else:
            history = from_plain(ModelHistory, fields)
        if not all(re.fullmatch(r"[0-9]{1,19}", each.version) for each in history.episodes):
            raise ValueError("a version is not a number")
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        log.warning("the history in %s cannot be read, and is left out: %s", path, error)
        return None
    return history


def _is_newer(path: Path) -> bool:
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        return bool(json.loads(path.read_bytes())["format"] > _FORMAT)
    return False


def _in_range(fields: dict[str, Any]) -> dict[str, Any]:
    """Times, counts and paces, which are calculated with. A check's errors may be of any size."""
    for key, value in fields.items():
        is_time = key.endswith("_at") or key in ("at", "start", "end")
        is_figure = (is_time or key.isdecimal() or key == "further_rows") and isinstance(value, int | float)
        if is_figure and value and not (0 < value < _LATEST_TIME if is_time else 1e-30 < abs(value) < 1e30):
            raise ValueError(f"`{key}` is out of range")
    return fields


def make_room(folder: Path) -> None:
    with suppress(OSError):
        if len(paths := list(folder.iterdir())) >= _MOST_FILES:
            min(paths, key=lambda path: path.stat().st_mtime).unlink()


def _digest(name: str) -> str:
    """A name may be too long for a file, or hold a slash."""
    return hashlib.sha256(name.encode(errors="surrogateescape")).hexdigest()[:16]
