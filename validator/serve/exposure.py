"""Tell the recorder what the worker learns. No failure to record may cost a check or a quarantine."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

from validator.core.errors import TritonError
from validator.repository.config.traits import uses_tensorrt
from validator.serve.errors import ErrorLog
from validator.serve.quarantines import QuarantineTable
from validator.serve.snapshot import ModelView
from validator.state.evidence import record_for
from validator.state.history.recorder import Recorder
from validator.triton.server import IndexEntry
from validator.triton.statistics import Statistics

_TASK = "count clients' rows"


class Exposure:
    def __init__(self, recorder: Recorder, quarantines: QuarantineTable, errors: ErrorLog) -> None:
        self._quarantines, self._recorder, self._errors = quarantines, recorder, errors

    @contextmanager
    def recording(self) -> Iterator[None]:
        try:
            with self._recorder.watching():
                yield
        finally:
            with suppress(TritonError), self._errors.shield(_TASK):
                self._recorder.save_probed()

    def look(
        self,
        index: Sequence[IndexEntry],
        engines: Collection[str],
        statistics: Sequence[Statistics] | None = None,
        asked_at: float = 0.0,
    ) -> None:
        by_hand = (each for each in self._quarantines.stored.values() if each.held and each.desired.by_hand)
        held = {record.model: record for record in by_hand}
        with self._errors.shield(_TASK):
            followed = {*engines, *held, *self._quarantines.engines.with_findings}
            self._recorder.follow(followed)
            self._recorder.read_all(statistics, asked_at)
            for record in held.values():
                self._recorder.distrust(record)
            for name in filter(self._quarantines.is_quarantined, followed):
                self._recorder.note_quarantine(name)
            self._recorder.save_changes()
            self._recorder.keep_only(followed | {entry.name for entry in index})

    def before_check(self, name: str) -> None:
        with self._errors.shield(_TASK):
            self._recorder.read(name)

    def after_probe(self) -> None:
        with self._errors.shield(_TASK):
            self._recorder.read_probed()

    def after_check(self, name: str, views: Iterable[ModelView]) -> None:
        with self._errors.shield(_TASK):
            for view in views:
                if view.engine and not view.stale:
                    # The finding's own words, which mention no quarantine, since that may be over when they are read.
                    finding = record_for(self._quarantines.engines.current(name), view.result)
                    is_tensorrt = uses_tensorrt(view.engine.model.config)
                    if finding and view.result.verdict.faulty:
                        self._recorder.judge(finding.result, is_tensorrt, since=finding.since)
                    else:
                        self._recorder.judge(view.result, is_tensorrt)
            self._recorder.save(name)
            self._recorder.save_probed()

    def counted(self, view: ModelView) -> ModelView:
        return (
            replace(view, exposed_rows=self._recorder.exposed_rows(*view.key)) if view.result.verdict.faulty else view
        )
