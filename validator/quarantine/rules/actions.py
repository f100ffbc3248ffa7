"""The steps that `next_action` chooses from."""

from dataclasses import dataclass, field

from validator.repository.config import ModelConfig
from validator.state.record import Edit, Quarantine, Status

SOON = 0.25
"""Seconds until the next look, while a command should keep waiting."""


@dataclass(frozen=True)
class Action:
    """Two of one kind for one model are equal, and `reconcile` takes each at most once."""

    model: str

    def intent(self, record: Quarantine, now: float) -> Quarantine:
        """The record to save before the step."""
        return record


@dataclass(frozen=True)
class _Changing(Action):
    def intent(self, record: Quarantine, now: float) -> Quarantine:
        return record.with_applied(changed_at=now)


class RemovePrivateCopy(Action):
    """One that a crash left loaded."""


class Unmask(Action):
    """A folder that a crash left masked."""


class RestoreFolders(_Changing):
    """Move back what an unload moved out."""


class HideVersions(_Changing):
    """Move the folders of those that a rollback bars out of Triton's sight."""


class RestoreVersions(_Changing):
    """Move those folders back."""


@dataclass(frozen=True)
class Settle(Action):
    """Wait a moment: a deploy tool may be halfway through a file, and replacing it then would lose the rest."""

    changed_at: tuple[float, ...] = field(default=(), compare=False)
    """Of the files before the wait. Their clock need not be ours, so they are compared only with themselves."""


class Validate(Action):
    """What was safe for the config that we first saw need not be for one that was deployed since."""


@dataclass(frozen=True)
class CountRevert(Action):
    edits: tuple[Edit, ...] = field(compare=False)
    """The overwritten files as they are now, so that each revert counts once."""

    def intent(self, record: Quarantine, now: float) -> Quarantine:
        counted = record.with_applied(reverts=record.applied.reverts + 1)
        return counted.with_status(effect="pending", awaiting_check=False)


class CopyOnnx(Action):
    """Give each version the file that a fallback names. Triton would not start without it."""


class RemoveCopies(Action):
    """Of the ONNX source, once the fallback is over."""


class AddSecondModel(_Changing):
    """The capped engine, and the splitter that calls it."""


@dataclass(frozen=True)
class FillPlaceholder(Action):
    """Under polling, give the second model its engine."""

    was_loaded: bool = field(default=False, compare=False)

    def intent(self, record: Quarantine, now: float) -> Quarantine:
        return record.with_applied(changed_at=now) if self.was_loaded else record


class LeavePlaceholder(_Changing):
    """Under polling, take the second model's engine out of service before its folder goes."""


class Resplit(Action):
    """The model has other versions now, beside the one that is quarantined."""


class RemoveSecondModel(Action):
    """From the repository and from Triton."""


@dataclass(frozen=True)
class CompareEngines(Action):
    """Make sure that the engine which a load would bring is the one being served."""

    optional: bool = field(default=False, compare=False)
    """Only a file's date casts doubt, so the load goes ahead where they cannot be compared."""


class Touch(Action):
    """Have the next load rebuild the model, rather than update it in place."""


class Rearm(Action):
    """Our override made Triton forget that a deployment is waiting on disk. Have the next load find it again."""


@dataclass(frozen=True)
class Override(_Changing):
    config: ModelConfig = field(compare=False)
    optional: bool = field(default=False, compare=False)
    """Its failure is no failure of the quarantine."""
    newest_file: float = field(default=0.0, compare=False)

    def intent(self, record: Quarantine, now: float) -> Quarantine:
        record = record.with_applied(changed_at=now, newest_file=self.newest_file)
        return record.with_status(effect="pending") if self.model == record.model else record


class Hold(Override):
    """Load a member as it is served, so that loading its ensemble does not deploy it from disk."""

    def intent(self, record: Quarantine, now: float) -> Quarantine:
        return record


@dataclass(frozen=True)
class KeepEdit(Action):
    """The file is right, and only our record of it is not."""

    edit: Edit = field(compare=False)


@dataclass(frozen=True)
class WriteConfig(_Changing):
    edit: Edit = field(compare=False)

    def intent(self, record: Quarantine, now: float) -> Quarantine:
        # The undoing of a change, which leaves an obstacle, is not undone in turn.
        trying = record.applied.trying or (self.model == record.model and not record.applied.obstacle)
        return record.with_applied(changed_at=now, trying=trying)


@dataclass(frozen=True)
class Load(Action):
    """From disk."""

    optional: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Unload(Action):
    ensembles: tuple[str, ...] = field(compare=False)

    def intent(self, record: Quarantine, now: float) -> Quarantine:
        return record.with_status(ensembles=self.ensembles)


class MoveFolders(_Changing):
    """Of the model and its ensembles, out of the repository."""


@dataclass(frozen=True)
class Restart(Action):
    done: str = field(compare=False)
    """What has been done so far, for the status if Docker refuses."""


@dataclass(frozen=True)
class Reject(Action):
    """The change cannot stand."""

    reason: str = field(compare=False)


@dataclass(frozen=True)
class Done:
    status: Status
    requeue_after: float | None = None
    """Seconds after which time alone may have changed the answer."""
    by_override: bool = False

    def applied_to(self, record: Quarantine) -> Quarantine:
        record = record.with_status(**vars(self.status))
        if self.status.awaiting_check:
            return record.with_applied(trying=False)
        if self.status.effect != "served":
            return record
        return record.with_applied(trying=False, earlier=None, by_override=self.by_override)
