"""Choose the versions that a rollback serves, and refuse one that Triton might not load."""

from collections.abc import Iterable

from validator.core.errors import Refused
from validator.core.text import versions_named
from validator.engines.inspection import built_with
from validator.quarantine.effects.version_folders import hash_of, with_versions
from validator.quarantine.rules.diff import Diff
from validator.quarantine.rules.observed import ConfigFile
from validator.quarantine.rules.versions import chosen
from validator.repository.config.completion import could_come_from
from validator.repository.config.demands import demands_of
from validator.repository.config.traits import uses_tensorrt
from validator.repository.files import engine_files
from validator.state.history.episode import Episode
from validator.state.history.files import histories
from validator.state.record import Mitigation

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


class _Choice:
    def __init__(self, change: Diff, file: ConfigFile, limit: int) -> None:
        self._change, self._file, self._limit, self._config = change, file, limit, file.source.original
        self._served = (change.served and tuple(change.seen.served_engines)) or change.coming(change.model)
        if not self._served:
            raise Refused("it has no version to roll back")
        record, state_dir = change.record, change.settings.state_dir
        mitigations = filter(None, (record.mitigation, record.applied.earlier))
        self._earlier = next((each for each in mitigations if each.barred), None)
        ours = (each for each in histories(state_dir, change.model) if each.key.identity == record.key.identity)
        self._episodes = [episode for history in ours for episode in history.episodes]

    def mitigation(self) -> Mitigation:
        file, barred, reasons = self._file, self._unwanted(), {}
        # A newer version that waits on disk may be the fix, and is left alone.
        present = [each for each in file.versions if int(each) <= int(self._served[-1]) and each not in barred]
        while kept := chosen(present, self._config):
            asked = (each for each in reversed(kept) if each == kept[-1] or each not in self._served)
            version, why = next(((each, why) for each in asked if (why := self._why_not(each))), ("", ""))
            if not why:
                break
            reasons[version] = f"version {version} {why}"
            present.remove(version)
        else:
            only = "its `version_policy` allows" if self._config.version_policy.HasField("specific") else "is on disk"
            whys = "; ".join([*reasons.values()][:_MOST_REASONS]) or f"there is no earlier version that {only}"
            raise Refused(f"it has no version to roll back to: {whys}")
        barred |= {version: hash_of(file, version) for version in reasons}
        if odd := [each for each in barred if each in file.versions and not (file.folder / each).is_dir()]:
            raise Refused(f"the folder of {versions_named(odd)} is not named by its number alone")
        return Mitigation(
            "rollback",
            engines=tuple(f"{version}:{hash_of(file, version)}" for version in kept),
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
            version: sha256 or hash_of(file, version) or before.get(version, "") for version, sha256 in unwanted.items()
        }

    def _why_not(self, version: str) -> str:
        if not any(each.version == version and each.last_healthy_at for each in self._episodes):
            return "has not been seen healthy with this --state-dir and --repository"
        sha256 = hash_of(self._file, version)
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
        if built and needed and built != needed:
            return f"was built with TensorRT {built}, and the served engine with {needed}"
        return ""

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
