"""What lint can say. Users script against the codes, so each keeps its name and its severity."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from enum import Enum
from typing import Any

from validator.core.text import printable


class Error(str, Enum):
    """Triton would refuse the model, or fail or spoil its requests."""

    STRAY_FOLDER = "stray-folder"
    UNREADABLE = "unreadable"
    CONFIG_SYNTAX = "config-syntax"
    UNKNOWN_FIELD = "unknown-field"
    NAME_MISMATCH = "name-mismatch"
    BACKEND = "backend"
    NO_VERSION = "no-version"
    MISSING_FILE = "missing-file"
    BAD_MODEL_FILE = "bad-model-file"
    TENSOR = "tensor"
    BATCH_SIZE = "batch-size"
    SCHEDULER = "scheduler"
    STATE_ORDER = "state-order"
    INSTANCE_GROUP = "instance-group"
    WARMUP = "warmup"
    METRICS = "metrics"
    ENSEMBLE_GRAPH = "ensemble-graph"
    ENSEMBLE_MEMBER = "ensemble-member"
    ENSEMBLE_BATCH_SIZE = "ensemble-batch-size"
    ENSEMBLE_TENSOR = "ensemble-tensor"
    SPLIT_ENGINE = "split-engine"
    ONNX_MISMATCH = "onnx-mismatch"
    ONNX_VERSION = "onnx-version"
    ONNX_NODE = "onnx-node"
    ACCELERATOR = "accelerator"
    PLAN_MISMATCH = "plan-mismatch"
    PLAN_RELEASE = "plan-release"


class Caution(str, Enum):
    """Triton may well start, but something deserves a look."""

    EMPTY_REPOSITORY = "empty-repository"
    NEWER_FIELD = "newer-field"
    NEWER_ONNX = "newer-onnx"
    LABELS_OUTSIDE = "labels-outside"
    LABELS_SHORT = "labels-short"
    CUSTOM_BACKEND = "custom-backend"
    IGNORED_FILE = "ignored-file"
    IGNORED_VERSION = "ignored-version"
    EMPTY_PLAN = "empty-plan"
    DUPLICATE_TENSOR = "duplicate-tensor"
    ENGINE_ON_CPU = "engine-on-cpu"
    ENSEMBLE_UNBOUNDED = "ensemble-unbounded"
    ONNX_SHAPE = "onnx-shape"
    NO_REFERENCE = "no-reference"
    REFERENCE_MISMATCH = "reference-mismatch"
    PLAN_UNREADABLE = "plan-unreadable"
    PLAN_VERSION = "plan-version"
    PLAN_MIN_BATCH = "plan-min-batch"
    UNKNOWN_MODEL = "unknown-model"
    SETTINGS_FILE = "settings-file"


Problems = Iterator[tuple[Error | Caution, str]]
"""What a rule yields about one model: a code and a message."""


@dataclass(frozen=True)
class Finding:
    model: str
    """The folder's name. Empty for the repository as a whole."""
    severity: str
    code: str
    message: str

    @classmethod
    def of(cls, model: str, code: Error | Caution, message: str) -> "Finding":
        return cls(model, "error" if isinstance(code, Error) else "warning", code.value, message)

    @property
    def is_error(self) -> bool:
        return self.severity == "error"

    def __str__(self) -> str:
        line = f"{self.severity}: {self.model + ': ' if self.model else ''}{self.message} [{self.code}]"
        # A folder's name may hold control characters, or bytes that are not UTF-8.
        return printable(line)


def findings_json(findings: Sequence[Finding]) -> dict[str, Any]:
    return {"schema": 1, "findings": [asdict(finding) for finding in findings]}
