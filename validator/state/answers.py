"""The answers that `serve` remembers, in one private file for each model. Field names are the stored format."""

import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from validator.core.errors import StorageError
from validator.core.npz import from_npz, to_npz
from validator.core.paths import identity_of
from validator.core.results import Previous
from validator.core.settings import Settings
from validator.inputs.remembered import Answers, Recall
from validator.state.history.files import file_stem, make_room
from validator.state.keys import key_for
from validator.state.record import Key
from validator.state.store import Store

log = logging.getLogger(__name__)

MOST_BYTES = 10**6
_FOLDER, _FORMAT = "answers", 1
_MOST_ENGINES = 3


@dataclass(frozen=True)
class Identity:
    """What tells one served engine from another."""

    version: str
    sha256: str | None
    is_sure: bool = False
    """Otherwise the plan that was hashed may have come after the one that is served."""
    loaded_at: float = 0.0
    """When the sidecar first saw this load."""
    load: int = -1
    """Its serial number, which also changes whenever a reload may have been missed."""


@dataclass(frozen=True)
class Remembered:
    engine: Identity
    answers: Answers
    previous: Previous | None


@dataclass(frozen=True)
class Memory:
    key: Key
    engines: tuple[Remembered, ...] = ()
    """In the order in which they were last served."""

    def own(self, engine: Identity) -> Remembered | None:
        """Only where nothing but a change around this very engine could explain other answers."""

        def is_own(known: Identity) -> bool:
            has_hash = known.is_sure and engine.sha256 and known.sha256 == engine.sha256
            # A plan that was the last one served cannot be waiting behind another.
            return known == engine or bool(has_hash and (engine.is_sure or known == self.engines[-1].engine))

        return next((each for each in self.engines if is_own(each.engine)), None)

    def recall(self, engine: Identity) -> Recall:
        own = self.own(engine)
        known = own or next(reversed(self.engines), None)
        return Recall(known.answers, known is own, known.engine.version) if known else Recall(None, False)

    def serving(self, latest: Remembered) -> "Memory":
        sha256 = latest.engine.sha256
        others = [each for each in self.engines if each is not latest and not (sha256 and each.engine.sha256 == sha256)]
        return replace(self, engines=(*others, latest)[-_MOST_ENGINES:])

    def previous_for(self, engine: Identity, compared: Previous | None, saw_load: bool) -> Previous | None:
        """An engine that answers like the last one, and may well be it, keeps what was known of that."""
        if not (compared and compared.answers == "same"):
            return compared
        last = self.engines[-1]
        if engine.sha256 and last.engine.sha256:
            return last.previous if engine.sha256 == last.engine.sha256 else compared
        is_reloaded = engine.version != last.engine.version or (saw_load and engine.loaded_at != last.engine.loaded_at)
        return compared if is_reloaded else last.previous


class AnswerFile:
    def __init__(self, settings: Settings, model: str) -> None:
        self._settings, self._model, self._store = settings, model, Store(settings.state_dir)
        self.path = settings.state_dir / _FOLDER / f"{file_stem(model, settings.triton)}.npz"

    def read(self) -> Memory:
        return _read(self.path) or Memory(key_for(self._settings, self._model))

    def write(self, memory: Memory) -> None:
        """The oldest engines make room."""
        for first in range(len(memory.engines)):
            if len(content := to_npz(replace(memory, engines=memory.engines[first:]), _FORMAT)) <= MOST_BYTES:
                if not self.path.exists():
                    make_room(self._store.subfolder(_FOLDER))
                self._store.replace_file(self.path, content, self.path.with_suffix(f".{uuid.uuid4().hex[:8]}"))
                return


def answer_files(state_dir: Path, model: str, repositories: Sequence[Path | str], triton: str | None) -> list[Path]:
    roots = set(map(identity_of, repositories))
    memories = ((path, _read(path)) for path in (state_dir / _FOLDER).glob(f"{file_stem(model)}.npz"))
    return [path for path, memory in memories if not memory or memory.key.belongs_to(roots, triton)]


def forget_answers(paths: Sequence[Path]) -> None:
    try:
        for path in paths:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise StorageError(f"cannot remove {error.filename}: {error.strerror}") from None


def _read(path: Path) -> Memory | None:
    try:
        return from_npz(Memory, path, _FORMAT, 2 * MOST_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError) as error:
        log.warning("the answers in %s cannot be read, and are left out: %s", path, error)
        return None
