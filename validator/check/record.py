"""`record`: check each served model, and save its baseline unless its answers cannot be trusted."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from validator.check.options import CheckOptions, ProbeEvent
from validator.check.server import check_server
from validator.core.advice import software_versions
from validator.core.errors import UsageError
from validator.core.files import replace_file, require_outside
from validator.core.npz import to_npz
from validator.core.results import ModelResult, Outcome, Report, Verdict
from validator.core.settings import Settings
from validator.inputs.baseline import FORMAT, Baseline, Origin, Recording, Saved
from validator.repository.baselines import FILE_NAME
from validator.state.history.files import HistoryFiles
from validator.triton.server import TritonServer


def record_server(
    settings: Settings, output: Path, on_step: Callable[[ProbeEvent], None]
) -> tuple[Report, list[Saved]]:
    """Each baseline is written once its model is done, so that only one is in memory."""
    require_outside("--output", output, settings.repository)
    with _writing(output):
        output.mkdir(parents=True, exist_ok=True)
    with TritonServer(settings) as server:
        software = software_versions(server.version())
    recordings: dict[tuple[str, str], Recording] = {}
    saved: list[Saved] = []

    def on_result(result: ModelResult) -> None:
        if kept := save_baseline(result, recordings.pop((result.name, result.version), None), output, software):
            saved.append(kept)

    options = CheckOptions(on_recorded=recordings.__setitem__, on_result=on_result)
    return check_server(settings, on_step, options, HistoryFiles.for_check(settings)), saved


def save_baseline(
    result: ModelResult, recording: Recording | None, output: Path, software: Mapping[str, str]
) -> Saved | None:
    can_name_folder = "/" not in result.name and result.name not in (".", "..")
    if not (recording and recording.cases and _can_trust(result) and can_name_folder):
        return None
    baseline = Baseline(**vars(recording), origin=_origin(result, software))
    _write(path := output / result.name / result.version / FILE_NAME, baseline)
    return baseline.saved_at(path)


def _can_trust(result: ModelResult) -> bool:
    """The engine must be steady and finite alone. For its own answers, single rows must also be its right side."""
    checks = {check.name: check for check in result.checks}
    if not checks or checks["repeatable"].result is not Outcome.PASSED:
        return False
    if checks["finite"].result is not Outcome.PASSED and not checks["finite"].safe_batch_size:
        return False
    if result.errored and result.verdict is Verdict.INCONCLUSIVE:
        return False
    return _has_reference(result) or not (result.verdict is Verdict.WRONG or result.unproven or result.provisional)


def _has_reference(result: ModelResult) -> bool:
    """Samples may have answers of their own, but the probes do not."""
    return result.reference is not None and result.reference.provider != "recorded"


def _origin(result: ModelResult, software: Mapping[str, str]) -> Origin:
    reference = result.reference if _has_reference(result) else None
    return Origin(
        result.name,
        result.version,
        time.time(),
        result.engine_sha256,
        reference=f"{reference.source} ({reference.provider})" if reference else None,
        is_onnx_runtime=bool(reference and reference.is_onnx_runtime),
        knows_side=bool(reference) or max(result.sizes_confirmed, default=1) > 1,
        software=software,
    )


def _write(path: Path, baseline: Baseline) -> None:
    """The one that it replaces is kept, since that one's engine may be gone for good."""
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists():
            former = path.with_name(f"{path.name}.old")
            replace_file(former, path.read_bytes(), path.with_name(f".{former.name}"), mode=path.stat().st_mode)
        mode = 0o600 if any(case.is_real for case in baseline.cases) else 0o666
        replace_file(path, to_npz(baseline, FORMAT), path.with_name(f".{path.name}"), mode=mode)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"--output: cannot write {path}: {error.strerror}; choose another folder") from None
