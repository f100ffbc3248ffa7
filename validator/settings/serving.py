"""Settings for `serve`."""

from typing import Annotated

from pydantic import ByteSize, Field

from validator.settings.base import Address, Section, SettingsPath

Share = Annotated[float, Field(gt=0, le=1)]


class ServingSettings(Section):
    listen: Address = "127.0.0.1:8003"
    """Where `serve` answers HTTP."""
    interval: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 300
    """Seconds between checks of an unchanged model."""
    compute_budget: Share = 0.01
    """The share of time that Triton may spend on repeat checks; `interval` stretches to keep within it."""
    probe_duty: Share = 0.5
    """The share of a check's time with a probe in flight; 1 sends probes back to back while no client is seen."""
    reference_cache_bytes: Annotated[ByteSize, Field(ge=0)] = ByteSize(2**28)
    """Memory for the answers of local ONNX references, for all models together; 0 keeps none."""
    evidence: SettingsPath | None = None
    """Where `serve` writes what a TensorRT bug report needs."""
    evidence_bytes: Annotated[ByteSize, Field(gt=0)] = ByteSize(2**30)
    """How much evidence `serve` keeps; the oldest goes first."""
