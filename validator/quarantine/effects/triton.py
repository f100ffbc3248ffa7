"""What Triton serves right now, and the calls that change it."""

import copy
from collections.abc import Mapping
from functools import cached_property

from validator.core.errors import Refused, Rejected, TritonError, TritonUnreachable, UnreadableFolder
from validator.core.processes import wait_for
from validator.core.settings import Settings
from validator.quarantine.rules.loads import rebuilds_the_model
from validator.quarantine.rules.observed import Served
from validator.quarantine.rules.text import plain
from validator.repository.config import ModelConfig
from validator.repository.config.marks import is_marked, with_nonce
from validator.triton.configs import ServedConfigs, served_config
from validator.triton.server import TritonServer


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
