"""Look at the repositories and at Triton. Nothing here changes either."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from validator.core.errors import BucketOutage
from validator.core.files import stamp
from validator.core.settings import Settings
from validator.quarantine.effects.triton import TritonControl
from validator.quarantine.effects.version_folders import with_versions
from validator.quarantine.repositories import Repositories
from validator.quarantine.rules.diff import Diff
from validator.quarantine.rules.observed import ConfigFile, Mode, Observed, Served
from validator.repository.buckets.files import outage_of, refresh
from validator.repository.config import ConfigError, ModelConfig, config_path, read_config
from validator.repository.config.marks import is_marked, is_ours
from validator.repository.config.splitting import SPLITTER_FILE, SPLITTER_FOLDER, copied_versions, foreseen_versions
from validator.repository.config.traits import ensembles_above, is_ensemble, members_of, uses_tensorrt, with_members
from validator.repository.files import engine_files, engine_sha256, model_folder, outage_for, versions_to_serve
from validator.state.record import Key, Quarantine, State
from validator.state.status import belonging_to
from validator.triton.configs import ServedConfigs


@dataclass(frozen=True)
class Context:
    settings: Settings
    triton: TritonControl | None
    """None when only files are to be touched."""
    is_replaced: Callable[[str], bool] | None = None
    """As in `Observed`. Only a process that has followed Triton's loads knows this and what follows."""
    may_be_replaced: Callable[[str], bool | None] = lambda _: None
    may_be_new: bool = False
    seen_polling: bool = False

    @property
    def mode(self) -> Mode:
        if self.triton is None or self.triton.explicit:
            return "explicit" if self.triton else "offline"
        told = self.settings.control_mode
        return told if told in ("poll", "none") else "poll" if self.seen_polling else "auto"


def observe(record: Quarantine, state: State, context: Context) -> Diff:
    key, triton = record.key, context.triton
    with suppress(BucketOutage):
        refresh(key.repositories, context.settings.bucket_cache_size)
    neighbours = belonging_to(state.quarantines, key.repositories, key.triton)
    files, loaded = _surroundings(record, state, triton)
    placeholders = frozenset(name for name, each in loaded.items() if is_ours(name) and is_ensemble(each.config))
    seen = Observed(
        context.mode,
        files,
        {name: each for name, each in loaded.items() if name not in placeholders},
        placeholders=placeholders,
        placeholders_on_disk=frozenset(_placeholders_among(record.applied.second_folders)),
        every_config=tuple(triton.configs.by_name.values()) if triton else (),
        maybe_replaced=frozenset(name for name in loaded if _may_be_replaced(name, record, files, loaded, context)),
        others=tuple(other for other in neighbours if other.model != key.model),
        replaced=frozenset(filter(context.is_replaced, loaded) if context.is_replaced else ()),
        may_be_new=context.may_be_new,
        restarted_at=state.restarts.get(context.settings.restart_container or "", 0.0),
    )
    if seen.mode == "auto" and context.settings.dry_run and _was_explicit([record, *neighbours], seen):
        seen = replace(seen, mode="explicit")
    elif seen.mode == "auto" and record.is_releasing and record.applied.polled:
        seen = replace(seen, mode="poll")
    served = seen.served[key.model].versions if key.model in seen.served else ()
    if triton and not served:
        seen = replace(seen, load_failure=triton.load_failure(key.model))
    if file := seen.files.get(key.model):
        own, onnx_name = seen.served.get(key.model), record.mitigation and record.mitigation.onnx_name
        on_disk = file.source.original
        as_served = own.config if own and uses_tensorrt(own.config) else on_disk
        engines = _hashes(file.folder, on_disk, versions_to_serve(file.folder, on_disk))
        served = tuple((own and copied_versions(own.config)) or served)  # Whichever versions a splitter is loaded as.
        served_engines = _hashes(file.folder, as_served, served)
        findings = tuple(each for each in state.engines if each.key.identity == key.identity)
        faults = (each.result for each in findings if each.current)
        moved_on = any(f.version in served and f.engine_sha256 not in (None, served_engines[f.version]) for f in faults)
        seen = replace(
            with_versions(seen, file, record.mitigation),
            engines=engines,
            plans={version: _distinct(engine_files(file.folder, on_disk, version)) for version in engines},
            served_engines=served_engines,
            findings=findings,
            with_onnx=frozenset(v for v in file.versions if onnx_name and (file.folder / v / onnx_name).exists()),
            doubted=moved_on and context.is_replaced is None,
        )
    if file and record.mitigation and (second := record.mitigation.second_name):
        versions = [*record.mitigation.hashes]
        versions += [] if record.mitigation.pinned else map(str, foreseen_versions(versions)[-1:])
        splitters = (file.folder / SPLITTER_FOLDER / version / SPLITTER_FILE for version in versions)
        seen = replace(seen, has_split_files=all(map(Path.exists, (file.folder.parent / second, *splitters))))
        if triton and second not in seen.served:
            loading = frozenset(entry.name for entry in triton.configs.entries.get(second, ()) if entry.loading)
            seen = replace(seen, second_failure=triton.load_failure(second), loading=loading)
    return Diff(record, replace(seen, outage=_outage(key, seen)), context.settings)


def _surroundings(
    record: Quarantine, state: State, triton: TritonControl | None
) -> tuple[dict[str, ConfigFile], dict[str, Served]]:
    """Only what a change can bear on is read afresh, so that it takes as long among many models as among few."""
    key = record.key
    repositories = Repositories(key.repositories, key.config_name, state.edits)
    if triton is None:
        return repositories.around(key.model), {}
    configs = triton.configs
    read = configs.follow(triton.server.index())
    files = repositories.around(key.model, ensembles_above(key.model, configs.members))
    while unread := (related := _related(record, files, configs)) - read:
        configs.reread(unread)
        read |= unread
    return files, {name: served for name in sorted(related) if (served := triton.served(name))}


def _related(record: Quarantine, on_disk: Iterable[str], configs: ServedConfigs) -> set[str]:
    mitigations = filter(None, (record.mitigation, record.applied.earlier, record.desired.wanted))
    named = [name for mitigation in mitigations for name in (mitigation.second_name, *mitigation.stale_models) if name]
    named += [record.model, *record.status.ensembles, *(Path(each).name for each in record.applied.second_folders)]
    return set(with_members([*named, *on_disk, *ensembles_above(record.model, configs.members)], configs.members))


def _may_be_replaced(
    name: str, record: Quarantine, files: Mapping[str, ConfigFile], loaded: Mapping[str, Served], context: Context
) -> bool:
    """Where nobody has followed its loads, only its files' dates can tell. A release by hand serves the disk."""
    if name not in files:
        return False
    if (known := context.may_be_replaced(name)) is not None:
        return known
    return record.held and not files[name].late_versions.isdisjoint(loaded[name].versions)


def _placeholders_among(folders: Sequence[str]) -> Iterator[str]:
    for folder in map(Path, folders):
        with suppress(ConfigError):
            yield from [folder.name] * is_ensemble(read_config(folder / "config.pbtxt"))


def _was_explicit(records: Sequence[Quarantine], seen: Observed) -> bool:
    """A dry run may not ask, so it goes by what a command has found out or left behind."""
    return any(record.applied.explicit for record in records) or any(map(is_marked, seen.every_config))


def _outage(key: Key, seen: Observed) -> str:
    """Only of the models that a change could load."""
    if not outage_of(key.repositories):
        return ""
    members = {name: members_of(file.source.current) for name, file in seen.files.items()}
    members |= {name: members_of(served.config) for name, served in seen.served.items()}
    concerned = with_members([key.model, *ensembles_above(key.model, members)], members)
    outage = max(outage_for(list(map(Path, key.repositories)), name) for name in concerned)
    return outage and f"{outage}. The change waits for the bucket."


def _hashes(folder: Path, config: ModelConfig, versions: Sequence[str]) -> dict[str, str | None]:
    return {version: engine_sha256(engine_files(folder, config, version)) for version in versions}


def _distinct(files: Sequence[Path]) -> tuple[str, ...]:
    return tuple({engine_sha256([file]): file.name for file in files}.values())


def fingerprint(record: Quarantine, context: Context, repositories: Repositories) -> int:
    """A cheap summary of all that `observe` would find, so that it is called only after a change.

    `repositories`, and the configs of `context`, are shared by every quarantine of one look.
    """
    assert context.triton and context.is_replaced
    settings, configs, ensembles = context.settings, context.triton.configs, repositories.ensembles
    members = {name: file.members for name, file in ensembles.items()}
    configs.reread((record.model, *record.status.ensembles))
    names = sorted(_related(record, with_members(ensembles_above(record.model, members), members), configs))
    folders = {name: folder for name in names if (folder := model_folder(settings.repository, name))}
    paths = [config_path(folder, settings.model_config_name) for folder in folders.values()]
    paths += sorted(folders[record.model].glob("*/*")) if record.model in folders else ()
    served = (configs.by_name[name].SerializeToString(deterministic=True) for name in names if name in configs.by_name)
    entries = (entry for name in names for entry in configs.entries.get(name, ()))
    broken = (file for file in ensembles.values() if file.unreadable or file.unparsed)
    files = ((path, stamp(path)) for path in paths)
    seen = *served, *entries, *broken, *files, *filter(context.is_replaced, names)
    progress = record.applied.trying, record.applied.retry_at
    return hash((record.desired, record.mitigation, progress, seen, context.may_be_new))
