"""A config that names a backend which Triton lacks stops it from starting, and no call lists its backends."""

from validator.core.errors import Refused
from validator.quarantine.rules.diff import Diff
from validator.repository.config.traits import is_onnx


def require_python(change: Diff) -> None:
    in_use = any(config.backend == "python" or config.runtime == "model.py" for config in change.seen.every_config)
    _require(change, "Python", "has_python_backend", in_use or change.settings.has_python_backend)


def require_onnxruntime(change: Diff) -> None:
    in_use = any(map(is_onnx, [*change.seen.every_config, *([change.file.source.original] if change.file else [])]))
    _require(change, "ONNX Runtime", "has_onnxruntime_backend", in_use or change.settings.has_onnxruntime_backend)


def _require(change: Diff, backend: str, setting: str, is_known: bool) -> None:
    is_tried = change.seen.mode in ("explicit", "poll") and change.served
    if not (is_tried or is_known):
        raise Refused(
            f"a {change.record.action} needs Triton's {backend} backend, and would stop a Triton that lacks it from "
            "starting. No call shows whether this one has it; if it does, as NVIDIA's -py3 images do, "
            f"set `{setting}: true`"
        )
