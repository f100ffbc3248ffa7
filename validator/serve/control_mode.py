"""What `serve` has learnt of Triton's control mode, which no call reports. A restart may change it."""

import logging
import math

from validator.core.settings import Settings
from validator.quarantine.effects.triton import TritonControl
from validator.repository.config import ModelConfig

log = logging.getLogger(__name__)

_FASTEST_RESTART_SECONDS = 3.0


class ControlMode:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._explicit: bool | None = None
        self._last_served: dict[str, tuple[float, ModelConfig | None]] = {}
        self.polls = False

    @property
    def takes_load_calls(self) -> bool | None:
        """None if that is not known. This asks nobody."""
        if self._explicit:
            return True
        if self._settings.control_mode == "auto":
            return None if self._settings.dry_run else self._explicit
        return self._settings.control_mode == "explicit" and self._explicit is None

    def ask_once(self, triton: TritonControl) -> None:
        if self._explicit is None:
            self._explicit = triton.explicit

    def watch(self, name: str, triton: TritonControl, now: float) -> None:
        """Without load calls, only a poll or a restart changes a served config."""
        if self._settings.control_mode != "auto" or self._settings.dry_run or self.polls:
            return
        served = triton.configs.by_name.get(name)
        (then, before), self._last_served[name] = self._last_served.get(name, (-math.inf, None)), (now, served)
        if before and served and served != before and now - then < _FASTEST_RESTART_SECONDS and not triton.explicit:
            log.info("Triton followed a change to the files, so it polls its repository")
            self.polls = True
