"""Parse, question and edit model configs."""

from validator.repository.config.reading import ModelConfig, config_path, parse_config, read_config, read_content
from validator.repository.config.syntax import ConfigError

__all__ = ["ConfigError", "ModelConfig", "config_path", "parse_config", "read_config", "read_content"]
