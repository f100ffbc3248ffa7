"""Replace a config so that Triton reloads the whole model, and move a model's folder out of the repository and back."""

import errno
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from validator.core import files as disk
from validator.core.errors import Rejected
from validator.core.files import date_after, newest_date
from validator.quarantine.repositories import Repositories
from validator.quarantine.rules.observed import ConfigFile
from validator.repository.config.traits import members_of
from validator.state.journal import explained, journalled, put_file
from validator.state.record import Edit, Intent, Quarantine, as_bytes, as_text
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


def move_out(locked: LockedState, record: Quarantine, folders: Sequence[Path]) -> Quarantine:
    """`folders` come outermost ensemble first: Triton does not start on an ensemble that lacks a member."""
    for folder in folders:
        # A new place each time, since an earlier copy of this folder may still be moved out.
        place = locked.store.folder.resolve() / "unloaded" / uuid.uuid4().hex[:8] / folder.name
        record = locked.put(record.with_applied(moved_out={**record.applied.moved_out, str(folder): str(place)}))
        with explained(place):
            place.parent.mkdir(parents=True)
            try:
                disk.move_folder(folder, place)
            except OSError as error:
                place.parent.rmdir()
                hint = ", or put --state-dir on the repository's mount" if error.errno == errno.EXDEV else ""
                raise Rejected(
                    f"{folder} cannot be moved to {place.parent} ({error.strerror}). Move "
                    f"{', then '.join(each.name for each in folders)} out of the repository yourself{hint}"
                ) from None
        locked.audit(record.model, f"move {folder} to {place}", record.desired.reason)
    return record


def move_back(locked: LockedState, record: Quarantine, repositories: Repositories) -> Quarantine:
    """Members come back before their ensembles. An ensemble that Triton could not load yet stays moved out."""
    while ready := [
        (Path(home), Path(place))
        for home, place in record.applied.moved_out.items()
        if os.path.lexists(home) or not os.path.lexists(place) or _could_load(Path(place), repositories)
    ]:
        home, place = ready[0]
        if os.path.lexists(place) and os.path.lexists(home):
            locked.audit(
                record.model, f"leave {place}", f"{home} was deployed again; delete the old copy when you like"
            )
        elif os.path.lexists(place):
            with explained(home):
                disk.move_folder(place, home)
                place.parent.rmdir()
            locked.audit(record.model, f"move {place} to {home}", "it is released")
        remaining = {each: place for each, place in record.applied.moved_out.items() if each != str(home)}
        record = locked.put(record.with_applied(moved_out=remaining))
    return record


def _could_load(folder: Path, repositories: Repositories) -> bool:
    config = repositories.read(folder).source.current
    members = [repositories.folder(name) for name in members_of(config)]
    limits = [repositories.read(member).source.current.max_batch_size for member in members if member]
    return None not in members and all(limit == 0 or limit >= config.max_batch_size for limit in limits)
