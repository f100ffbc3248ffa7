"""One check's use of the remembered answers: which to compare the engine with, and which to keep afterwards."""

from dataclasses import replace

from validator.core.files import stamp
from validator.core.results import ModelResult
from validator.core.settings import Settings
from validator.inputs.remembered import Answers, Recall
from validator.repository.config.traits import is_plan
from validator.serve.loads import LoadedModel
from validator.state.answers import AnswerFile, Identity, Remembered


class AnswerMemory:
    def __init__(self, settings: Settings, engine: LoadedModel) -> None:
        # Only a plan holds all that decides its answers.
        sha256 = engine.sha256 if is_plan(engine.model.config) and not engine.disowned else None
        is_sure = bool(sha256) and not engine.may_be_replaced(settings)
        self._engine = Identity(engine.model.version, sha256, is_sure, engine.seen_at, engine.load)
        self._saw_load, self._file = engine.saw_load, AnswerFile(settings, engine.model.name)
        self._stamp, self._memory = stamp(self._file.path), self._file.read()
        self._own = self._memory.own(self._engine)
        self._fresh: Answers | None = None

    @property
    def recall(self) -> Recall:
        return replace(self._memory.recall(self._engine), keep=self._keep)

    @property
    def was_forgotten(self) -> bool:
        """Since the check began."""
        return self._stamp is not None and stamp(self._file.path) is None

    def told(self, result: ModelResult) -> ModelResult:
        """An engine is compared with the previous one once, and every later verdict repeats that."""
        if self._own:
            return result.after(self._own.previous)
        compared = result.previous or self.recall.awaited
        return result.after(self._memory.previous_for(self._engine, compared, self._saw_load))

    def save(self, result: ModelResult) -> None:
        latest = Remembered(self._engine, self._fresh, result.previous) if self._fresh else self._own
        is_known = self._memory.engines and latest is self._memory.engines[-1]
        if latest and not is_known and result.checks:  # A result has none if the engine was replaced meanwhile.
            self._file.write(self._memory.serving(latest))

    def _keep(self, answers: Answers) -> None:
        self._fresh = answers
