"""YAML, variables and flags, as frozen values."""

from validator.core.settings.model import ModelSettings
from validator.core.settings.schema import Settings
from validator.core.settings.sources import load_settings

__all__ = ["ModelSettings", "Settings", "load_settings"]
