"""What differs between the Triton releases that lint knows."""

from collections.abc import Iterator, Mapping

from validator.catalog.folder import ModelFolder
from validator.lint.findings import Caution, Error, Problems
from validator.lint.text import fields_of, place

TENSORRT_VERSIONS = {"24.10": "10.5", "26.07": "11.1"}
SERVER_VERSIONS = {"24.10": "2.51.0", "26.07": "2.71.0"}
_NEWER_FIELDS = ("model_metrics", "ensemble_scheduling.max_inflight_requests")


def refused_by(complaints: Mapping[str, str], release: str | None, error: Error, caution: Caution) -> Problems:
    """`complaints` is by release. With none named, only what all of them refuse is an error."""
    if release and release in complaints:
        yield error, complaints[release]
    elif release is None and len(complaints) == len(SERVER_VERSIONS):
        yield error, complaints[max(complaints)]
    elif release is None:
        yield from ((caution, f"{text}, or name your release with --triton-release") for text in complaints.values())


def check_release(model: ModelFolder, release: str | None) -> Problems:
    for where, field in _newer_than_24_10(model):
        if release == "24.10":
            yield Error.UNKNOWN_FIELD, f"{where}: Triton 24.10 does not know {field}; remove it, or use a later release"
        elif release is None:
            yield Caution.NEWER_FIELD, f"{where}: Triton 24.10 would refuse {field}; name yours with --triton-release"
    for control in model.config.model_metrics.metric_control:
        if not control.metric_identifier.family or not control.histogram_options.buckets:
            yield Error.METRICS, "each metric_control needs metric_identifier.family and histogram_options.buckets"


def _newer_than_24_10(model: ModelFolder) -> Iterator[tuple[str, str]]:
    """Where in the config, and what. A field that comes again is named once."""
    first: dict[str, int] = {}
    for path, field in fields_of(model):
        if path in _NEWER_FIELDS:
            first.setdefault(f"the field `{path}`", field.start)
        elif path == "platform" and model.written.platform == "torch_aoti":
            first.setdefault("the platform `torch_aoti`", field.start)
    return ((place(model, start), what) for what, start in first.items())
