"""Settings for quarantine."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt

from validator.settings.base import AnyCase, Section, SettingsPath
from validator.system.files import default_state_dir


class ActingSettings(Section):
    state_dir: SettingsPath = Field(default_factory=default_state_dir)
    """Holds the findings, the quarantines, the journal and the audit log. It must lie outside every repository."""
    dry_run: bool = False
    """Show what would change, and change nothing."""
    model_config_name: str | None = None
    """Triton's `--model-config-name`, which no call reveals; `default` says that Triton has no such flag."""
    control_mode: Annotated[Literal["auto", "explicit", "poll", "none"], AnyCase] = "auto"
    """Triton's `--model-control-mode`. No call tells poll from none, and a dry run makes no call for explicit."""
    poll_wait: NonNegativeFloat = 20
    """Seconds to give a Triton that may be polling to notice a file: above its `--repository-poll-secs`."""
    edit_files: bool = True
    """False leaves even a writable repository alone, so that only config overrides are used."""
    has_python_backend: bool = False
    """Vouches for the backend that `split` needs, where Triton can neither try it first nor is seen using it."""
    has_onnxruntime_backend: bool = False
    """The same, for the backend that `fallback` needs."""
    max_quarantines_per_hour: NonNegativeInt = 5
    """Past this many newly quarantined models in an hour, `serve` only alerts."""
    verify_private_copy: bool = False
    """In explicit mode, check a new engine under a cap on a private copy."""
    restart_container: str | None = None
    """In mode none, the Docker container to restart so that a change takes effect."""
    restart_interval: NonNegativeFloat = 3600
    """The fewest seconds between two restarts of that container."""
    docker_host: str | None = None
    """The Docker daemon for `restart_container`. By default `DOCKER_HOST`, or else the usual socket."""
