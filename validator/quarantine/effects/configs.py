"""Replace a config file, in a way that Triton answers with a whole reload."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from validator.core.files import date_after, newest_date
from validator.quarantine.rules.observed import ConfigFile
from validator.state.journal import journalled, put_file
from validator.state.record import Edit, Intent, as_bytes, as_text
from validator.state.store import LockedState


def write_config(locked: LockedState, file: ConfigFile, edit: Edit, model: str, why: str) -> None:
    with journalled(locked, Intent(model, why, as_text(file.content), edit)):
        path = Path(os.path.realpath(file.path))
        with as_a_new_version(file), noticed(file.folder, [path]):
            put_file(locked, path, as_bytes(edit.written), file.folder.parent)


@contextmanager
def as_a_new_version(file: ConfigFile | None) -> Iterator[None]:
    """Touches the versions before the block, in case we die in it, and after, in case a poll came in between."""
    if file:
        touch_versions(file)
    yield
    if file:
        touch_versions(file)


def touch_versions(file: ConfigFile) -> None:
    """Triton answers any other change in a folder with an update in place, if the config stays the same."""
    with noticed(file.folder, [file.folder / version for version in file.versions]):
        pass


@contextmanager
def noticed(folder: Path, paths: Iterable[Path]) -> Iterator[None]:
    """Triton sees a change only if it is dated after all else in the model's folder, which may lie in the future."""
    newest = newest_date(folder)
    yield
    for path in paths:
        with suppress(OSError):
            date_after(path, newest)
