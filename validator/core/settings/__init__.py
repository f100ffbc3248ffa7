"""YAML, variables and flags, as frozen values."""

from validator.core.settings.schema import ModelSettings, Settings
from validator.core.settings.sources import load_settings

__all__ = ["ModelSettings", "Settings", "load_settings"]
