"""Read the configs that a plan needs. Nothing here writes."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import NamedTuple

from validator.core import files as disk
from validator.core.errors import Refused
from validator.core.files import Stamp
from validator.core.paths import shown, url_of
from validator.quarantine.rules.observed import ConfigFile
from validator.quarantine.rules.plan import Source
from validator.quarantine.rules.text import parse_plain, without_our_edit
from validator.repository.config import ConfigError, config_path, read_config, read_content
from validator.repository.config.marks import has_our_comment, is_ours
from validator.repository.config.traits import ensembles_above, members_of, with_members
from validator.repository.files import changed_after, engine_files, hidden_versions, model_folder, versions_on_disk
from validator.state.record import Edit, file_identity

_MOST_CONFIGS = 2**14


class _Listed(NamedTuple):
    folder: str
    path: str
    stamp: Stamp | None


@dataclass(frozen=True)
class EnsembleFile:
    folder: Path
    members: tuple[str, ...] = ()
    is_edited: bool = False
    unparsed: bytes = b""
    unreadable: str = ""


class Repositories:
    """It lists the folders once, so it is made afresh for each look."""

    def __init__(self, roots: Iterable[Path | str], config_name: str | None, edits: Sequence[Edit] = ()) -> None:
        self._roots = list({Path(root).resolve(): Path(root) for root in roots}.values())
        self._config_name = config_name
        self._edits = {edit.identity: edit for edit in edits}

    def folder(self, name: str) -> Path | None:
        found = [folder for root in self._roots if (folder := model_folder([root], name))]
        if len(found) > 1:
            first, second = (shown(folder.parent) for folder in found[:2])
            raise Refused(f"{name} is in both {first} and {second}; remove or rename one")
        return found[0] if found else None

    @cached_property
    def ensembles(self) -> dict[str, EnsembleFile]:
        """Every config that is one or may be, at the first call. Only those that have changed are read."""
        found = map(_as_ensemble, self._configs)
        return {file.folder.name: file for file in found if file and not is_ours(file.folder.name)}

    def commented(self) -> Iterator[Path]:
        """The configs that have our comment."""
        for path in (Path(each.path) for each in self._configs):
            with suppress(ConfigError):
                yield from [path] * has_our_comment(read_content(path))

    def read(self, folder: Path) -> ConfigFile:
        path = config_path(folder, self._config_name)
        try:
            content = read_content(path)
            current = parse_plain(content)
            recorded = self._recorded(folder)
            original = without_our_edit(content, recorded)
            source = Source(current, parse_plain(original))
        except ConfigError as error:
            place = ConfigError(error.problem, error.line, error.column, shown(path))
            raise Refused(f"a config that does not parse is never edited: {place}") from None
        versions = versions_on_disk(folder)
        # In a bucket we can touch nothing, and cannot tell whether the config came with its versions or later.
        ours = [] if url_of(folder) else [folder / version for version in versions]
        return ConfigFile(
            folder,
            path,
            content,
            original,
            source,
            recorded,
            versions=tuple(versions),
            hidden=hidden_versions(folder),
            changed_at=_changed_at(path),
            versions_changed_at=min(map(_newest_change, ours), default=0.0),
            late_versions=frozenset(v for v in versions if changed_after(engine_files(folder, current, v), path)),
            touchable=len(ours) == len(versions) and all(map(_can_touch, ours)),
            variants=dict(_variants(folder)),
        )

    def around(self, model: str, above_in_triton: Iterable[str] = ()) -> dict[str, ConfigFile]:
        """The model, the ensembles that are above it or that we have edited, and their members."""
        own = self.folder(model)
        if not (own or self._edits):
            return {}
        members = {name: file.members for name, file in self.ensembles.items()}
        above = ensembles_above(model, members)
        for name, file in self.ensembles.items():
            if file.unreadable and name != "lost+found":
                raise Refused(f"{file.unreadable}, and it may be an ensemble that a cap would break")
            if any(each.encode(errors="surrogateescape") in file.unparsed for each in (model, *above)):
                self.read(file.folder)  # Refuses it, with the place of the mistake.
        files = {model: self.read(own)} if own else {}
        files |= {name: self.read(self.ensembles[name].folder) for name in above}
        edited = [name for name, file in self.ensembles.items() if file.is_edited or self._recorded(file.folder)]
        for name in set(with_members([*files, *edited, *members.keys() & above_in_triton], members)) - set(files):
            # A neighbour is read only for its limit, and one that Triton cannot load has none.
            with suppress(Refused):
                files |= {name: self.read(member)} if (member := self.folder(name)) else {}
        for name, config in files.items():
            if name in (model, *above) or (name in members and config.recorded):
                files[name] = replace(config, unwritable=self._why_unwritable(config))
        return files

    @cached_property
    def _configs(self) -> list[_Listed]:
        return [each for root in self._roots for each in _list_configs(root, self._config_name)]

    def _recorded(self, folder: Path) -> Edit | None:
        return self._edits.get(file_identity(str(config_path(folder, self._config_name)), str(folder.parent)))

    def _why_unwritable(self, file: ConfigFile) -> str:
        if url := url_of(file.folder.parent):
            return f"{url} is a bucket, which is never written"
        real = Path(os.path.realpath(file.path))
        if not disk.repository_holding(real, self._roots):
            return f"{file.path} is a link that leaves the repository"
        stamp = disk.stamp(file.path)
        alike = (Path(each.path) for each in self._configs if each.stamp == stamp and each.path != str(file.path))
        if sharers := [path for path in alike if Path(os.path.realpath(path)) == real]:
            return f"{file.path} is the same file as {sharers[0]}"
        if file.content is None and file.path.is_symlink():
            return f"{file.path} is a link to nothing"
        if not os.access(real.parent, os.W_OK):
            return f"{real.parent} is read-only"
        if file.content is not None and not disk.can_keep_owner(real):
            return f"{real} would lose its owner unless we ran as user {real.stat().st_uid}, group {real.stat().st_gid}"
        return ""


def _list_configs(root: Path, config_name: str | None) -> Iterator[_Listed]:
    """As text, since paths would cost more than the calls."""
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError), os.scandir(root) as entries:
        for folder in sorted(entry.path for entry in entries if _is_folder(entry)):
            path = str(config_path(Path(folder), config_name)) if config_name else f"{folder}/config.pbtxt"
            yield _Listed(folder, path, disk.stamp(path))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    with suppress(OSError):
        return entry.is_dir()
    return False


def _as_ensemble(config: _Listed) -> EnsembleFile | None:
    try:
        return _read_ensemble(*config)
    except ConfigError as error:  # Never kept, since a disk may fail once.
        return EnsembleFile(Path(config.folder), unreadable=str(error))


@lru_cache(maxsize=_MOST_CONFIGS)
def _read_ensemble(folder: str, path: str, _stamp: Stamp | None) -> EnsembleFile | None:
    content = read_content(Path(path)) or b""
    if b"ensemble_scheduling" not in content:
        return None
    try:
        return EnsembleFile(Path(folder), tuple(members_of(parse_plain(content))), has_our_comment(content))
    except ConfigError:
        return EnsembleFile(Path(folder), unparsed=content)


def _changed_at(path: Path) -> float:
    stamp = disk.stamp(path)
    return stamp.changed_ns / 1e9 if stamp else 0.0


def _newest_change(version: Path) -> float:
    return max(map(_changed_at, (version, *version.glob("*"))))


def _can_touch(version: Path) -> bool:
    return os.access(version, os.W_OK) or (version.exists() and version.stat().st_uid == os.geteuid() != 0)


def _variants(folder: Path) -> Iterator[tuple[Path, int]]:
    for variant in sorted(folder.glob("configs/*.pbtxt")):
        with suppress(ConfigError):
            yield variant, read_config(variant).max_batch_size
