"""Where baselines lie: beside a plan, or in a folder of their own that is laid out like a repository."""

import os
from collections.abc import Sequence
from pathlib import Path

from validator.core.errors import UsageError
from validator.core.settings import Settings
from validator.repository.files import matching_version, model_folder, subfolders_of, version_folder, versions_on_disk

FILE_NAME = "baseline.npz"


def recorded_models(folder: Path) -> list[str]:
    """Never none, or a wrong path would compare nothing and pass."""
    try:
        names = [name for name in subfolders_of(folder) if _recorded_versions(folder / name)]
    except OSError as error:
        raise UsageError(f"--baseline: cannot read {folder}: {error.strerror}; give what `record` wrote") from None
    if not names:
        raise UsageError(f"--baseline: {folder} holds no MODEL/VERSION/{FILE_NAME}; give what `record` wrote")
    return names


def named_baseline(settings: Settings, name: str, version: str, served: Sequence[str] = ()) -> Path | None:
    """From `--baseline`. `served` has the model's versions, oldest first; by default those on disk."""
    if (folder := model_folder([settings.baseline] if settings.baseline else [], name)) is None:
        return None
    if not served and (own := model_folder(settings.repository, name)):
        served = versions_on_disk(own)
    chosen = matching_version(_recorded_versions(folder), version, newest=list(served[-1:]) in ([version], []))
    return folder / chosen / FILE_NAME if chosen else None


def own_baseline(settings: Settings, name: str, version: str) -> Path | None:
    """In the model's own version folder."""
    folder = model_folder(settings.repository, name)
    return path if folder and os.path.lexists(path := version_folder(folder, version) / FILE_NAME) else None


def has_baseline(settings: Settings, name: str, version: str) -> bool:
    return bool(named_baseline(settings, name, version) or own_baseline(settings, name, version))


def _recorded_versions(folder: Path) -> list[str]:
    return [version for version in versions_on_disk(folder) if os.path.lexists(folder / version / FILE_NAME)]
