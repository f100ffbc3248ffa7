"""What Triton serves right now, and the calls that change it."""

import copy
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from validator.core.errors import Refused, Rejected, TritonError, TritonUnreachable, UnreadableFolder
from validator.core.processes import wait_for
from validator.core.settings import Settings
from validator.quarantine.effects.files import touch_versions
from validator.quarantine.rules.diff import Diff
from validator.quarantine.rules.loads import rebuilds_the_model
from validator.quarantine.rules.observed import Served
from validator.quarantine.rules.text import plain
from validator.repository.config import ModelConfig
from validator.repository.config.marks import is_marked, placeholder, with_nonce
from validator.repository.config.splitting import engine_behind
from validator.state.store import LockedState
from validator.triton.configs import ServedConfigs, served_config
from validator.triton.server import TritonServer

_MASKS = ("co", "confi")
"""Triton sees no change in a folder while two names in it begin like the path of its config."""


class TritonControl:
    """Made afresh for each change, since Triton may restart in another mode."""

    def __init__(self, server: TritonServer, settings: Settings, configs: ServedConfigs | None = None) -> None:
        self.server, self._settings, self.configs = server, settings, configs or ServedConfigs(server)

    @cached_property
    def explicit(self) -> bool:
        """Only a load call can tell, and a dry run makes none."""
        settings = self._settings
        return settings.control_mode == "explicit" if settings.dry_run else self.server.is_explicit()

    def config(self, name: str) -> ModelConfig | None:
        return served_config(self.server, name)

    def served(self, name: str) -> Served | None:
        """As `configs` last saw it."""
        if (config := self.configs.by_name.get(name)) is None:
            return None
        versions = {entry.version for entry in self.configs.entries[name] if entry.ready and not entry.hidden}
        return Served(plain(copy.deepcopy(config)), tuple(sorted(versions, key=int)))

    def load_failure(self, name: str) -> str:
        """As `configs` last saw it."""
        entries = [entry for entry in self.configs.entries.get(name, ()) if entry.state == "UNAVAILABLE"]
        return next((entry.reason for entry in entries if entry.reason and not entry.unloaded), "")

    def load(self, name: str, config: ModelConfig | None = None, files: Mapping[str, bytes] | None = None) -> None:
        """Every load of a quarantine comes through here. If Triton refuses, what it served stays in service."""
        if not rebuilds_the_model(self.config(name), config):
            raise Refused(f"loading {name} now could update it in place, which crashes Triton's TensorRT backend")
        if config is not None:
            config = with_nonce(config) if is_marked(config) else copy.deepcopy(config)
            config.name = name
        try:
            self.server.load(name, config, files)
        except TritonUnreachable:
            raise
        except TritonError as error:
            hint = " (Triton's log has the cause)" if isinstance(error, UnreadableFolder) else ""
            raise Rejected(f"Triton would not load {name}: {error}{hint}") from None

    def unload(self, name: str, seconds: float) -> None:
        if self.config(name):
            self.server.unload(name)
            wait_for(lambda: not self.config(name), seconds)


def hold_place(
    locked: LockedState, triton: TritonControl, change: Diff, name: str, member: str, versions: Iterable[str]
) -> bool:
    """Load `name` as a placeholder. False where that cannot be done safely.

    Loading an ensemble also deploys whatever has changed in its member's folder, so that folder is masked meanwhile.
    """
    file, served = change.seen.files.get(member), triton.config(member)
    if not (file and served and file.touchable and change.settings.edit_files) or engine_behind(served) == name:
        return False
    masks = [file.folder / mask for mask in _MASKS]
    if any(map(os.path.lexists, masks)) or not os.access(file.folder, os.W_OK):
        return False
    locked.put(locked.saved(change.record).with_applied(masks=tuple(map(str, masks))))
    try:
        touch_versions(file)
        for mask in masks:
            mask.touch()
        triton.load(name, placeholder(served), dict.fromkeys((f"{version}/empty" for version in versions), b"\n"))
    except (Rejected, OSError):
        return False
    finally:
        unmask(locked, change)
    return True


def unmask(locked: LockedState, change: Diff) -> None:
    record = locked.saved(change.record)
    masks = list(map(Path, record.applied.masks))
    for mask in masks:
        with suppress(FileNotFoundError):
            mask.unlink()
    for file in change.seen.files.values():
        if file.folder in {mask.parent for mask in masks}:
            touch_versions(file)
    locked.put(record.with_applied(masks=()))


def unload_own(locked: LockedState, triton: TritonControl, change: Diff, name: str, member: str) -> None:
    if versions := triton.server.versions(name):
        hold_place(locked, triton, change, name, member, versions)
    triton.unload(name, change.settings.timeout)
