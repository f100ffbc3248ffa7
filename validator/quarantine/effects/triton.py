"""What Triton serves right now, and the calls that change it."""

import copy
from collections.abc import Mapping
from functools import cached_property

from validator.errors import Refused, Rejected, TritonError, TritonUnreachable
from validator.modelconfig import ModelConfig
from validator.modelconfig.marks import is_marked, with_nonce
from validator.quarantine.rules.loads import rebuilds_the_model
from validator.quarantine.rules.observed import Served
from validator.quarantine.rules.text import plain
from validator.settings import Settings
from validator.system.waiting import wait_for
from validator.triton.server import TritonServer

_NOT_SERVED = ("NOT_FOUND", "UNAVAILABLE")


class TritonControl:
    """Made afresh for each change, since Triton may restart in another mode."""

    def __init__(self, server: TritonServer, settings: Settings | None = None) -> None:
        self.server, self._settings = server, settings

    @cached_property
    def explicit(self) -> bool:
        """Only a load call can tell, and a dry run makes none."""
        settings = self._settings
        return settings.control_mode == "explicit" if settings and settings.dry_run else self.server.is_explicit()

    def config(self, name: str, timeout: float | None = None) -> ModelConfig | None:
        """None if it is not served."""
        try:
            return self.server.config(name, timeout=timeout)
        except TritonUnreachable:
            raise
        except TritonError as error:
            if error.code not in _NOT_SERVED or "restricted" in error.detail:
                raise
            return None

    def served(self) -> dict[str, Served]:
        versions: dict[str, set[str]] = {}
        for entry in self.server.index():
            if entry.ready:
                versions.setdefault(entry.name, set()).update(() if entry.hidden else [entry.version])
        configs = {name: config for name in sorted(versions) if (config := self.config(name))}
        return {name: Served(plain(config), tuple(sorted(versions[name], key=int))) for name, config in configs.items()}

    def load_failure(self, name: str) -> str:
        entries = [entry for entry in self.server.index() if entry.name == name and entry.state == "UNAVAILABLE"]
        return next((entry.reason for entry in entries if entry.reason not in ("", "unloaded")), "")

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
            hint = " (Triton's log has the cause)" if "failed to poll" in error.detail else ""
            raise Rejected(f"Triton would not load {name}: {error}{hint}") from None

    def unload(self, name: str, seconds: float) -> None:
        if self.config(name):
            self.server.unload(name)
            wait_for(lambda: not self.config(name), seconds)
