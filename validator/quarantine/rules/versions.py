"""Which of a model's versions a rollback, or its end, calls for. Pure.

A rollback moves version folders. With a `version_policy` in the file instead, the next new version would have a
polling Triton update the model in place, which crashes its TensorRT backend.
"""

from collections.abc import Collection, Iterable
from functools import cached_property

from validator.core.text import versions_named
from validator.quarantine.rules.observed import Observed
from validator.repository.config import ModelConfig
from validator.repository.files import chosen_by_policy
from validator.state.record import Quarantine


def chosen(versions: Iterable[str], config: ModelConfig) -> tuple[str, ...]:
    """Those that a load would bring."""
    return tuple(map(str, chosen_by_policy(sorted(map(int, versions)), config)))


class Versions:
    def __init__(self, record: Quarantine, seen: Observed) -> None:
        self._record, self._seen, self._file = record, seen, seen.files.get(record.model)
        self._served = seen.served[record.model].versions if record.model in seen.served else ()
        self._barred = record.barred
        self._kept = record.mitigation.hashes if record.mitigation and self._barred else {}

    @cached_property
    def due(self) -> tuple[str, ...]:
        """What Triton should serve. Only a rollback and its release ever change that."""
        record, earlier = self._record, self._record.applied.earlier
        if any(map(self._is_barred_in_service, self._served)):
            return tuple(self._kept)
        if not (earlier and earlier.barred and self._file and self._served and record.is_releasing):
            return self._served
        # A newer version that waits on disk is deployed only with proof.
        newest = max(map(int, (*self._served, *earlier.barred_hashes)))
        return self._chosen(each for each in self._file.versions if int(each) <= newest or record.desired.proven)

    @property
    def to_hide(self) -> list[str]:
        return [] if self._lost else self._barred_on_disk

    @property
    def to_restore(self) -> list[str]:
        hidden = self._file.hidden if self._file and self._record.action != "unload" else ()
        return [each for each in hidden if each not in self._barred]

    @property
    def why_stuck(self) -> str:
        """A barred engine is served or would be, and what was to take its place is gone."""
        if not (self._lost and self._file):
            return ""
        is_coming = not set(self._chosen(self._file.versions)).isdisjoint(self._barred_on_disk)
        if not (is_coming or self.due != self._served):
            return ""
        lost = versions_named(self._lost)
        return f"What was seen healthy as {lost} is no longer on disk. Put it back, or choose another action."

    @property
    def would_return(self) -> list[str]:
        """The barred versions that Triton does not serve, and would without the rollback."""
        back = {*self._barred_on_disk, *self._only_hidden} - set(self._served)
        return [each for each in self._after_release if each in back]

    @property
    def is_superseded(self) -> bool:
        """A release would change nothing of what is served."""
        return self._after_release == self._served == self.due

    @property
    def _after_release(self) -> tuple[str, ...]:
        return self._chosen({*self._file.versions, *self._file.hidden}) if self._file else ()

    @property
    def _only_hidden(self) -> Collection[str]:
        return set(self._file.hidden) - set(self._file.versions) if self._file else ()

    @property
    def _barred_on_disk(self) -> list[str]:
        """Another engine under the same number may be the fix."""
        return [version for version, sha256 in self._barred.items() if self._seen.on_disk.get(version) == sha256]

    @property
    def _lost(self) -> list[str]:
        return [version for version, sha256 in self._kept.items() if self._seen.on_disk.get(version) != sha256]

    def _is_barred_in_service(self, version: str) -> bool:
        seen = self._seen
        is_other = seen.on_disk.get(version) not in (None, "", self._barred.get(version))
        return version in self._barred and (not is_other or seen.doubted or self._record.model in seen.replaced)

    def _chosen(self, versions: Iterable[str]) -> tuple[str, ...]:
        return chosen(versions, self._file.source.original) if self._file else ()
