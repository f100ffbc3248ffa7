"""The config of every served model, kept from one look to the next, since a call for each takes long."""

import logging
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager

from validator.core.errors import NotServed, TritonError, TritonUnreachable
from validator.repository.config import ModelConfig
from validator.repository.config.traits import members_of
from validator.triton.server import IndexEntry, TritonServer

log = logging.getLogger(__name__)


class ServedConfigs:
    """A reload does not show in the index, so whoever depends on a config asks to `reread` it."""

    def __init__(self, server: TritonServer) -> None:
        self._server = server
        self._index: Sequence[IndexEntry] = ()
        self.entries: dict[str, list[IndexEntry]] = {}
        self.by_name: dict[str, ModelConfig] = {}
        self.members: dict[str, list[str]] = {}
        """Of each ensemble."""

    def follow(self, index: Sequence[IndexEntry]) -> set[str]:
        """Reads the configs of the models whose entries have changed, and returns their names."""
        if index == self._index:
            return set()
        entries: dict[str, list[IndexEntry]] = {}
        for entry in index:
            entries.setdefault(entry.name, []).append(entry)
        changed = {name for name in {*entries, *self.entries} if entries.get(name) != self.entries.get(name)}
        for name in changed:
            self._read(name, entries.get(name, ()))
        self._index, self.entries = index, entries
        return changed

    def reread(self, names: Iterable[str]) -> None:
        for name in names:
            self._read(name, self.entries.get(name, ()))

    def reread_unused(self) -> None:
        """Those with no counters that a reload would reset."""
        self.reread({each.name for each in self._server.statistics() if not each.requests})

    def forget(self) -> None:
        """The next `follow` reads them all."""
        self._index, self.entries, self.by_name, self.members = (), {}, {}, {}

    def _read(self, name: str, entries: Collection[IndexEntry]) -> None:
        config = served_config(self._server, name) if any(entry.ready for entry in entries) else None
        self.by_name.pop(name, None)
        self.members.pop(name, None)
        if config is not None:
            self.by_name[name] = config
            if members := members_of(config):
                self.members[name] = members


def served_config(server: TritonServer, name: str, timeout: float | None = None) -> ModelConfig | None:
    """None if it is not served."""
    try:
        return server.config(name, timeout=timeout)
    except NotServed:
        return None


@contextmanager
def unless_refused() -> Iterator[None]:
    """Only a Triton that does not answer at all gets out."""
    try:
        yield
    except TritonUnreachable:
        raise
    except TritonError as error:
        log.debug("Triton refused a call: %s", error)
