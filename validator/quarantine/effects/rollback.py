"""Choose the versions that a rollback serves, and move the folders of those that it bars."""

import filecmp
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from validator.core import files as disk
from validator.core.errors import Refused, Rejected
from validator.core.text import versions_named
from validator.engines.inspection import built_with
from validator.quarantine.effects.files import as_a_new_version
from validator.quarantine.rules.diff import Diff
from validator.quarantine.rules.observed import ConfigFile, Observed
from validator.quarantine.rules.versions import chosen
from validator.repository.config.completion import could_come_from
from validator.repository.config.demands import demands_of
from validator.repository.config.traits import uses_tensorrt
from validator.repository.files import HIDDEN_PREFIX, engine_files, engine_sha256, hidden_versions
from validator.state.history.episode import Episode
from validator.state.history.files import histories
from validator.state.journal import explained
from validator.state.record import Mitigation
from validator.state.store import LockedState

_INSTEAD = (
    "Deploy a right engine. Until then use `cap` or `split` for a fault in batches, or else `fallback` or `unload`"
)
_MOST_REASONS = 3


def rollback_for(change: Diff, limit: int) -> Mitigation:
    """`limit` is the batch limit that clients have. Raises `Refused` unless Triton is sure to load the result."""
    try:
        if change.file is None:
            raise Refused("a rollback needs the model's folder, so pass --repository")
        mitigation = _Choice(change, change.file, limit).mitigation()
        _require_no_pin(change, mitigation)
        _require_a_way(change, change.file, mitigation)
    except Refused as refusal:
        raise Refused(f"{refusal}. {_INSTEAD}") from None
    return mitigation


def with_versions(seen: Observed, file: ConfigFile, mitigation: Mitigation | None) -> Observed:
    """Adds what the disk holds of the versions that a rollback names."""
    if not (mitigation and mitigation.barred):
        return seen
    named, host = {*mitigation.hashes, *mitigation.barred_hashes}, _host(file, mitigation)
    links = [link for version in mitigation.barred_hashes for link in _links_out_of(file.folder / version)]
    links += [host] * host.is_symlink()
    return replace(
        seen,
        on_disk={version: _sha256(file, version) for version in file.versions if version in named},
        unmovable=f"{links[0]} is a link, which moving a version's folder would break or follow" if links else "",
    )


def _host(file: ConfigFile, mitigation: Mitigation) -> Path:
    return file.folder / [*mitigation.hashes][-1]


def _links_out_of(folder: Path) -> Iterator[Path]:
    """Only relative ones, which lead elsewhere after a move."""
    for link in filter(Path.is_symlink, (folder, *folder.rglob("*"))):
        target = link.readlink()
        if not (target.is_absolute() or Path(os.path.normpath(link.parent / target)).is_relative_to(folder)):
            yield link


class _Choice:
    def __init__(self, change: Diff, file: ConfigFile, limit: int) -> None:
        self._change, self._file, self._limit, self._config = change, file, limit, file.source.original
        self._served = (change.served and tuple(change.seen.served_engines)) or change.coming(change.model)
        if not self._served:
            raise Refused("it has no version to roll back")
        record = change.record
        self._earlier = next(
            (each for each in (record.mitigation, record.applied.earlier) if each and each.barred), None
        )
        ours = (
            each
            for each in histories(change.settings.state_dir, change.model)
            if each.key.identity == record.key.identity
        )
        self._episodes = [episode for history in ours for episode in history.episodes]

    def mitigation(self) -> Mitigation:
        file, barred, reasons = self._file, self._unwanted(), []
        # A newer version that waits on disk may be the fix, and is left alone.
        present = [each for each in file.versions if int(each) <= int(self._served[-1]) and each not in barred]
        while kept := chosen(present, self._config):
            asked = (each for each in reversed(kept) if each == kept[-1] or each not in self._served)
            version, why = next(((each, why) for each in asked if (why := self._why_not(each))), ("", ""))
            if not why:
                break
            reasons.append(f"version {version} {why}")
            barred[version] = _sha256(file, version)
            present.remove(version)
        else:
            only = "its `version_policy` allows" if self._config.version_policy.HasField("specific") else "is on disk"
            whys = "; ".join(reasons[:_MOST_REASONS]) or f"there is no earlier version that {only}"
            raise Refused(f"it has no version to roll back to: {whys}")
        if odd := [each for each in barred if each in file.versions and not (file.folder / each).is_dir()]:
            raise Refused(f"the folder of {versions_named(odd)} is not named by its number alone")
        return Mitigation(
            "rollback",
            engines=tuple(f"{version}:{_sha256(file, version)}" for version in kept),
            barred=tuple(f"{version}:{barred[version]}" for version in sorted(barred, key=int)),
        )

    def _unwanted(self) -> dict[str, str]:
        """What is barred already, and what is faulty. With no fault on record, the operator means the newest."""
        file, earlier, newest = self._file, self._earlier, self._served[-1]
        faults = (each for each in self._change.seen.findings if each.current and each.result.verdict.faulty)
        unwanted = {each.version: each.sha256 for each in faults if each.version in self._served}
        before = earlier.barred_hashes if earlier else {}
        if not (unwanted or (earlier and newest in earlier.hashes)):
            unwanted[newest] = None
        return before | {
            version: sha256 or _sha256(file, version) or before.get(version, "") for version, sha256 in unwanted.items()
        }

    def _why_not(self, version: str) -> str:
        if not any(each.version == version and each.last_healthy_at for each in self._episodes):
            return "has not been seen healthy with this --state-dir and --repository"
        sha256 = _sha256(self._file, version)
        own = [each for each in self._episodes if sha256 and (each.version, each.engine_sha256) == (version, sha256)]
        if not own:
            return "is no longer the engine that was seen healthy"
        latest = max(own, key=lambda each: each.result.finished_at if each.result else 0)
        if not latest.is_trusted or any(each.sha256 == sha256 for each in self._change.seen.findings):
            return "has come under suspicion itself"
        demands, limit = latest.healthy_under
        if limit < self._limit:
            return f"was seen healthy only up to batch {limit}, and clients may send {self._limit}"
        if not demands or demands != self._demands():
            return "was seen healthy under a config with other tensors, files, profiles or warmup"
        built, needed = (self._built_with(each) for each in (version, self._served[-1]))
        return (
            f"was built with TensorRT {built}, and Triton now runs {needed}"
            if built and needed and built != needed
            else ""
        )

    def _demands(self) -> str:
        served = self._change.served
        if served and uses_tensorrt(served.config):
            return demands_of(served.config)
        return _latest_demands(self._episodes, self._served[-1])

    def _built_with(self, version: str) -> str | None:
        return next(map(built_with, engine_files(self._file.folder, self._config, version)), None)


def _latest_demands(episodes: Iterable[Episode], version: str) -> str:
    own = (each for each in episodes if each.version == version)
    return max(((each.load.seen_at, each.demands) for each in own), default=(0, ""))[1]


def _require_no_pin(change: Diff, mitigation: Mitigation) -> None:
    configs = [*change.seen.every_config, *(each.source.current for each in change.seen.files.values())]
    for config in configs:
        for step in config.ensemble_scheduling.step:
            if step.model_name == change.model and str(step.model_version) in mitigation.barred_hashes:
                ensemble = f"the ensemble {config.name}" if config.name else "an ensemble"
                raise Refused(f"{ensemble} asks for version {step.model_version} by its number")


def _require_a_way(change: Diff, file: ConfigFile, mitigation: Mitigation) -> None:
    """In explicit mode Triton judges an override first. In the others it has only the disk."""
    if change.seen.mode == "explicit":
        return
    seen = with_versions(change.seen, file, mitigation)
    planned = Diff(change.record.with_applied(mitigation=mitigation), seen, change.settings)
    if planned.obstacle:
        raise Refused(f"{planned.obstacle}, and only in explicit mode can we roll back without moving a folder")
    origin = change.origins[change.model].config if change.served else file.source.original
    if origin != file.source.original and not could_come_from(origin, file.source.original):
        raise Refused("its config on disk is not the one that Triton serves, and may not fit an earlier version")


def _sha256(file: ConfigFile, version: str) -> str:
    return engine_sha256(engine_files(file.folder, file.source.original, version)) or ""


def hide(locked: LockedState, change: Diff, mitigation: Mitigation, why: str) -> None:
    """Oldest first, so that no crash leaves Triton with a version that it has never served."""
    file = change.seen.files[change.model]
    host = _host(file, mitigation)
    with as_a_new_version(file):
        for version in change.versions.to_hide:
            home = file.folder / version
            if earlier := hidden_versions(file.folder).get(version):
                _make_way(locked, change.model, earlier, home)
            try:
                for guest in list(home.glob(f"{HIDDEN_PREFIX}*")):
                    disk.move_folder(guest, host / guest.name)
                disk.move_folder(home, hidden := host / f"{HIDDEN_PREFIX}{version}")
            except OSError as error:
                raise Rejected(f"{home} cannot be moved into {host}: {error.strerror}") from None
            locked.audit(change.model, f"move {home} to {hidden}", why)


def restore(locked: LockedState, change: Diff, why: str) -> None:
    """Newest first, for the same reason."""
    file = change.seen.files[change.model]
    with as_a_new_version(file):
        for version in sorted(change.versions.to_restore, key=int, reverse=True):
            home, hidden = file.folder / version, file.hidden[version]
            if os.path.lexists(home):
                _make_way(locked, change.model, hidden, home)
            else:
                with explained(home):
                    disk.move_folder(hidden, home)
                locked.audit(change.model, f"move {hidden} to {home}", why)


def _make_way(locked: LockedState, model: str, hidden: Path, home: Path) -> None:
    """The version was deployed again. A tool that does so every minute must not fill the disk with copies."""
    with explained(hidden):
        if not _is_contained_in(hidden, home):
            disk.move_folder(hidden, aside := hidden.with_name(f"{hidden.name}-{uuid.uuid4().hex[:8]}"))
            locked.audit(model, f"leave {aside}", f"{home} was deployed again, with other files")
        elif hidden.is_symlink():
            hidden.unlink()
        else:
            shutil.rmtree(hidden)


def _is_contained_in(old: Path, new: Path) -> bool:
    names = [str(path.relative_to(old)) for path in old.rglob("*") if not path.is_dir()]
    _, different, missing = filecmp.cmpfiles(old, new, names, shallow=False)
    is_linked = not old.is_symlink() and any((new / name).resolve().is_relative_to(old.resolve()) for name in names)
    return not (different or missing or is_linked)
