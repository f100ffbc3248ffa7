"""The files of a split: a capped copy of the engine as a model of its own, and the splitter beside the original."""

import importlib.resources
import itertools
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from google.protobuf import text_format

from validator.core import files as disk
from validator.core.errors import Refused, Rejected
from validator.quarantine.effects.files import as_a_new_version, noticed
from validator.quarantine.effects.triton import TritonControl, unload_own
from validator.quarantine.rules.diff import Diff, Engines, hashes_of
from validator.quarantine.rules.mitigations import capped_engine, filled_in
from validator.quarantine.rules.observed import ConfigFile
from validator.quarantine.rules.split import may_poll, require_splittable
from validator.repository.config import ModelConfig
from validator.repository.config.marks import placeholder
from validator.repository.config.splitting import (
    SPLITTER_FILE,
    SPLITTER_FOLDER,
    engine_behind,
    foreseen_versions,
    second_name,
)
from validator.repository.config.traits import is_onnx
from validator.repository.files import engine_files
from validator.state.journal import explained, put_file
from validator.state.record import Mitigation
from validator.state.store import LockedState

_STAGING = f"{SPLITTER_FOLDER}/staging"
"""Triton takes any folder at the root for a model, and does not start on half of one."""
_QUIET_SECONDS = 1.0


def split_for(change: Diff, config: ModelConfig, mitigation: Mitigation, limit: int) -> Mitigation:
    served = change.served.config if change.served else None
    coming, copied = _listed(change.seen.engines), _listed({**change.seen.engines, **change.engines})
    pinned = not foreseen_versions(list(change.seen.engines))
    mitigation = replace(mitigation, engines=coming, pinned=pinned, filled_in=filled_in(config, served, limit))
    mitigation = replace(mitigation, second_name=second_name(change.model, capped_engine(config, mitigation), copied))
    file = require_splittable(Diff(change.record.with_applied(mitigation=mitigation), change.seen, change.settings))
    if not hashes_of(change.seen.engines):
        raise Refused(f"a split copies the engine, and {file.folder} has none that can be read. Use `cap`")
    for folder in (file.folder.parent, file.folder, *(file.folder / version for version in file.versions)):
        if not os.access(folder, os.W_OK):
            raise Refused(f"a split must write to the repository, and {folder} is read-only. Use `cap`")
    return mitigation


def add_second_model(locked: LockedState, change: Diff, file: ConfigFile, mitigation: Mitigation) -> None:
    record, folder = locked.saved(change.record), file.folder.parent / mitigation.second_name
    locked.put(record.with_applied(second_folders=tuple(sorted({*record.applied.second_folders, str(folder)}))))
    staging, splitter = file.folder / _STAGING, importlib.resources.files(__package__) / "splitter.py"
    try:
        shutil.rmtree(staging, ignore_errors=True)
        for version in change.protected_versions:
            (place := file.folder / SPLITTER_FOLDER / version).mkdir(parents=True, exist_ok=True)
            # A plain file of that name keeps Python from leaving a folder that only Triton's user could remove.
            (place / "__pycache__").touch()
            disk.write_whole(place / SPLITTER_FILE, splitter.read_bytes())
        for number in () if mitigation.pinned else foreseen_versions([*mitigation.hashes]):
            with suppress(FileExistsError):
                (place.parent / str(number)).symlink_to(place.name)
        if not folder.exists():
            _copy_engine(file, change.protected_versions, staging)
            config = _placeholder(change, folder.name) or capped_engine(file.source.original, mitigation)
            (staging / "config.pbtxt").write_text(text_format.MessageToString(config), "utf-8")
            disk.sync_tree(file.folder / SPLITTER_FOLDER)
            disk.move_folder(staging, folder)
    except OSError as error:
        shutil.rmtree(staging, ignore_errors=True)
        raise Rejected(f"the engine cannot be copied to {folder}: {error.strerror or error}") from None
    locked.audit(record.model, f"copy the engine to {folder}", record.desired.reason)


def fill_placeholder(locked: LockedState, file: ConfigFile, mitigation: Mitigation) -> None:
    _configure(locked, file.folder.parent / mitigation.second_name, capped_engine(file.source.original, mitigation))


def leave_placeholder(locked: LockedState, change: Diff, triton: TritonControl, name: str) -> None:
    _await_quiet(triton, name, change.settings.timeout)
    if change.file and (config := _placeholder(change, name)):
        _configure(locked, change.file.folder.parent / name, config)


def _placeholder(change: Diff, name: str) -> ModelConfig | None:
    """None if a splitter already sends its requests there, since they would go round in a circle."""
    if not (may_poll(change) and change.served and change.file):
        return None
    configs = change.served.config, change.file.source.current
    return None if name in map(engine_behind, configs) else placeholder(change.served.config)


def _configure(locked: LockedState, folder: Path, config: ModelConfig) -> None:
    if folder.is_dir():
        with noticed(folder, [path := folder / "config.pbtxt"]):
            put_file(locked, path, text_format.MessageToString(config).encode(), folder.parent)


def remove_second_model(locked: LockedState, change: Diff, triton: TritonControl | None, name: str) -> None:
    """The splitter goes with the last of them."""
    record = change.record
    if triton and name in change.seen.served and change.seen.mode != "none":
        _await_quiet(triton, name, change.settings.timeout)
    kept = tuple(each for each in record.applied.second_folders if Path(each).name != name)
    for folder in (Path(each) for each in record.applied.second_folders if each not in kept):
        home = folder.parent / record.model
        staging = Path(record.applied.moved_out.get(str(home), home)) / _STAGING
        with explained(folder), as_a_new_version(change.file):
            if folder.exists() and staging.parent.parent.is_dir():
                shutil.rmtree(staging, ignore_errors=True)
                staging.parent.mkdir(exist_ok=True)
                folder.rename(staging)
            for doomed in filter(Path.exists, (folder, staging if kept else staging.parent)):
                shutil.rmtree(doomed)
    if triton and triton.explicit:
        unload_own(locked, triton, change, name, record.model)
    locked.audit(record.model, f"remove {name}", "no splitter uses it")
    locked.put(record.with_applied(second_folders=kept))


def _listed(engines: Engines) -> tuple[str, ...]:
    return tuple(f"{version}:{engines[version]}" for version in sorted(engines, key=int))


def _copy_engine(file: ConfigFile, versions: Sequence[str], destination: Path) -> None:
    """Not links, since Triton does not start on one whose target a deployment has removed."""
    config = file.source.original
    # An ONNX file may keep its weights in any file beside it.
    paths = [[file.folder / each] if is_onnx(config) else engine_files(file.folder, config, each) for each in versions]
    for path in filter(Path.exists, (*itertools.chain(*paths), file.folder / "warmup")):
        (copy := destination / path.relative_to(file.folder)).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if path.is_dir() else shutil.copy)(path, copy)


def _await_quiet(triton: TritonControl, name: str, seconds: float) -> None:
    """A splitter that has been replaced still answers the requests in its queue."""
    deadline, answered = time.monotonic() + seconds, -1
    while time.monotonic() < deadline:
        counted = triton.server.statistics(name)
        if answered == (answered := sum(each.requests for each in counted)):
            return
        usual = sum(each.request_seconds for each in counted) / max(1, answered)
        time.sleep(_QUIET_SECONDS + 2 * usual)
