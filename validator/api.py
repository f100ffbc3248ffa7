"""The Python API, for a team's own test suite."""

from pathlib import Path
from typing import Any

from validator.core.errors import TritonUnreachable
from validator.core.results import Report


def check_triton(triton: str | None = None, *, config: Path | str | None = None, **settings: Any) -> Report:
    """What `triton-validator check` does. Keywords are top-level settings, such as `repository`, `model` and `seed`.

    Raises `ValidatorError` for bad settings or a Triton that does not answer, so that neither looks like a verdict.
    """
    from validator.check.server import check_server
    from validator.check.upgrade import against_earlier
    from validator.core.settings import load_settings
    from validator.state.caps import with_known_caps
    from validator.state.history.files import HistoryFiles

    loaded = load_settings(Path(config) if config else None, {"triton": triton, **settings})
    report = against_earlier(loaded, lambda: check_server(loaded, archive=HistoryFiles.for_check(loaded)))
    report = with_known_caps(report, loaded.state_dir, loaded.repository)
    if report.error:
        raise TritonUnreachable(report.error)
    return report
