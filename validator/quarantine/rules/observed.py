"""All that the rules know of the files and of Triton at one moment."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from validator.quarantine.rules.plan import Source
from validator.repository.config import ModelConfig
from validator.state.patch import has_edit_line
from validator.state.record import Edit, EngineRecord, Quarantine, as_text

Mode = Literal["offline", "explicit", "poll", "none", "auto"]
"""`auto` is poll or none, which no call tells apart."""


@dataclass(frozen=True)
class ConfigFile:
    folder: Path
    path: Path
    content: bytes | None
    original: bytes | None
    """`content` without our edit."""
    source: Source
    recorded: Edit | None = None
    versions: tuple[str, ...] = ()
    """Those that have a folder."""
    changed_at: float = 0.0
    versions_changed_at: float = 0.0
    """When the least recently changed of those folders last changed."""
    late_versions: frozenset[str] = frozenset()
    """Those whose plan changed after the config."""
    touchable: bool = True
    """Whether we may set the times of those folders."""
    unwritable: str = ""
    """Why we may not replace the file."""
    variants: Mapping[Path, int] = field(default_factory=dict)
    """The limit in each file under configs/, which Triton could be reading instead."""
    hidden: Mapping[str, Path] = field(default_factory=dict)
    """The versions whose folder a rollback has moved, and where to."""

    def edit(self, written: bytes | None, ours: bool = True) -> Edit:
        original = self.original if ours else written
        upstream = self._upstream if ours else None
        return Edit(str(self.path), str(self.folder.parent), as_text(original), as_text(written), upstream)

    @property
    def _upstream(self) -> str | None:
        text = as_text(self.content)
        if self.recorded and (self.recorded.written == text or has_edit_line(text or "")):
            return self.recorded.upstream
        return text if self.recorded and self.content != self.original else None


@dataclass(frozen=True)
class Served:
    config: ModelConfig
    versions: tuple[str, ...]
    """Empty for a model with no folder: one that was loaded with files, or whose folder is gone."""


@dataclass(frozen=True)
class Observed:
    mode: Mode
    files: Mapping[str, ConfigFile] = field(default_factory=dict)
    """Of the model, the ensembles above it or with an edit of ours, and their members."""
    served: Mapping[str, Served] = field(default_factory=dict)
    """Of those, and of the models that we have added."""
    engines: Mapping[str, str | None] = field(default_factory=dict)
    """For each version of the model that a load would bring, the hash of its engine."""
    served_engines: Mapping[str, str | None] = field(default_factory=dict)
    """For each served version, the hash of the file on disk that its config names."""
    on_disk: Mapping[str, str] = field(default_factory=dict)
    """For each version that a rollback serves or bars, and that has a folder, the hash of its engine or else ""."""
    unmovable: str = ""
    """Why a rollback cannot move the folders that it bars."""
    findings: tuple[EngineRecord, ...] = ()
    """Of the model's engines, past and present."""
    plans: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """For each version of `engines`, the different files among which Triton chooses by its GPU."""
    with_onnx: frozenset[str] = frozenset()
    """The versions that have the file that a fallback names."""
    has_split_files: bool = False
    second_failure: str = ""
    """Why Triton could not load the engine behind a splitter."""
    loading: frozenset[str] = frozenset()
    placeholders: frozenset[str] = frozenset()
    """Models of ours that Triton serves as one. They are not in `served`."""
    placeholders_on_disk: frozenset[str] = frozenset()
    every_config: Collection[ModelConfig] = ()
    """Of all that is served, as last read."""
    others: tuple[Quarantine, ...] = ()
    replaced: frozenset[str] = frozenset()
    """Models whose engine in memory is known not to be the one on disk."""
    maybe_replaced: frozenset[str] = frozenset()
    """Models whose plan may have been replaced since their load."""
    doubted: bool = False
    """The model was found faulty with an engine that is no longer on disk."""
    may_be_new: bool = False
    """An engine that cannot be hashed may be a new one, and its check is still awaited."""
    load_failure: str = ""
    restarted_at: float = 0.0
    """When we last restarted Triton's container."""
    outage: str = ""
    """Why `files` may be out of date: they are in a bucket that cannot be read."""
