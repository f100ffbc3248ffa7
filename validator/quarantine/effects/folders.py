"""Unload without load calls: move model folders out of the repository, and back. A rename is all or nothing."""

import errno
import os
import uuid
from collections.abc import Sequence
from pathlib import Path

from validator.core import files as disk
from validator.core.errors import Rejected
from validator.quarantine.repositories import Repositories
from validator.repository.config.ensembles import members_of
from validator.state.journal import explained
from validator.state.record import Quarantine
from validator.state.store import LockedState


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
