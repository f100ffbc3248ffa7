"""The loads that serve a change in explicit mode, and deploy nothing else.

Triton first gets each new config as an override, so it judges that config before a file holds it. Once the files are
written, a load from disk takes the override's place, provided that the disk holds nothing but what is served.
"""

import copy
from collections.abc import Collection, Iterator

from validator.quarantine.rules.actions import Action, CompareEngines, Done, Hold, Load, Override, Rearm, Touch
from validator.quarantine.rules.diff import Diff, hashes_of
from validator.quarantine.rules.plan import Step
from validator.quarantine.rules.progress import engine_would_change, pending
from validator.repository.config import ModelConfig
from validator.repository.config.completion import could_come_from
from validator.repository.config.marks import is_marked, marked, unmarked
from validator.repository.config.traits import is_ensemble, is_plan, members_of, uses_tensorrt, with_members
from validator.repository.files import ONE_DEPLOYMENT_SECONDS


def rebuilds_the_model(served: ModelConfig | None, config: ModelConfig | None) -> bool:
    """Whether loading `config`, or the disk for None, is sure not to be an update in place.

    Triton compares configs as they were before it completed them, which no call shows. So we are sure
    only of another limit, and of our mark, which comes with a nonce.
    """
    if served is None or served.HasField("ensemble_scheduling") or is_marked(served):
        return True
    if config is None:
        return False
    return is_marked(config) or is_ensemble(config) or config.max_batch_size not in (0, served.max_batch_size)


class Loads:
    def __init__(self, change: Diff, done: Collection[Action]) -> None:
        self._change, self._served, self._files = change, change.seen.served, change.seen.files
        self._done = done
        self._overridden = {action.model for action in done if isinstance(action, Override)}
        configs = {name: file.source.current for name, file in self._files.items()}
        configs |= {name: served.config for name, served in self._served.items()}
        self._members = {name: members_of(config) for name, config in configs.items()}

    def overrides(self) -> Iterator[Action | Done]:
        change = self._change
        due = [*self.revivals(), *filter(self._is_due, change.in_triton.steps)]
        yield from self._keep_engines(with_members([step.model for step in due], self._members))
        newest = max((file.changed_at for file in self._files.values()), default=0.0)
        for step in due:
            yield from self._shield_members(step.model)
            yield Override(step.model, self._override(step), step.model not in self._served, newest)
            if change.lags(step):
                yield pending(change, f"Triton took our load of {step.model}, and serves something else.", 60)

    def from_disk(self) -> Iterator[Action | Done]:
        planned = [step.model for step in self._change.in_triton.steps]
        for name in filter(planned.__contains__, with_members(planned, self._members)):
            if is_marked(self._served[name].config) and self._may_follow_disk(name):
                yield from self._shield_members(name)
                yield Load(name, optional=True)

    def back_into_service(self) -> Iterator[Action | Done]:
        """An ensemble that holds another unloaded model comes back by itself when that one does."""
        record = self._change.record
        unloaded = {other.model for other in self._change.seen.others if other.action == "unload"}
        for name in (record.model, *record.status.ensembles):
            if name not in self._served and unloaded.isdisjoint(self._below(name)):
                yield from self._keep_engines(self._below(name))
                yield from self._shield_members(name)
                has_no_folder = bool(record.key.repositories) and name not in self._files
                yield Load(name, optional=name != record.model or has_no_folder)

    def rearming(self) -> Iterator[Action]:
        for name in sorted(self._overridden.intersection(self._files, self._served)):
            if self._is_staged(name) and self._may_touch(name):
                yield Rearm(name)

    def revivals(self) -> list[Step]:
        """Ensembles that Triton dropped when someone deployed them with the old limit, and none unloaded by hand."""
        change, record = self._change, self._change.record
        if not (record.mitigation and change.served):
            return []
        seen_served = (name for name in change.on_disk.ensembles if name in record.status.ensembles)
        lost = [name for name in seen_served if name not in self._served and name in change.writes]
        # A file that we cannot write always lacks our edit, so only its time shows a deployment.
        since = record.applied.newest_file or record.applied.changed_at
        redeployed = any(self._files[name].changed_at > since for name in lost)
        begun = any(isinstance(action, Override) and action.optional for action in self._done)
        return list(filter(None, map(change.on_disk.step, lost))) if redeployed or begun or not change.obstacle else []

    def _is_due(self, step: Step) -> bool:
        leaves_mark = is_marked(self._served[step.model].config) and not self._keeps_mark(step)
        return self._change.lags(step) or leaves_mark

    def _keeps_mark(self, step: Step) -> bool:
        """Only the last word of a release goes without one."""
        return step.ours or self._must_pin(step.model, step.ours) or self._may_follow_disk(step.model)

    def _override(self, step: Step) -> ModelConfig:
        served = self._served.get(step.model)
        if served and not self._keeps_mark(step) and rebuilds_the_model(served.config, step.target):
            return step.target
        return marked(self._pinned(step.model, step.target, step.ours), step.source.original)

    def _keep_engines(self, names: list[str]) -> Iterator[Action | Done]:
        """A load reads the engine from disk, even with a config of ours."""
        change = self._change
        for name in names:
            if name not in self._served or self._deploys(name) or name in self._overridden:
                continue
            served, file = self._served[name], self._files.get(name)
            if served.versions and set(served.versions).isdisjoint(change.due(name)):
                continue
            if not served.versions or (file and not set(change.due(name)) <= set(file.versions)):
                why = f"{name} was loaded with files through the API, or its folder is gone"
            elif name in change.seen.replaced:
                why = f"Triton serves another engine as {name} than the one on disk"
            else:
                moved_on = name == change.model and change.seen.doubted and change.record.held
                doubted = change.origins[name].is_foreign or moved_on
                if (doubted and uses_tensorrt(served.config)) or self._may_be_replaced(name):
                    yield CompareEngines(name, optional=not doubted)
                continue
            yield engine_would_change(change, why)

    def _may_be_replaced(self, name: str) -> bool:
        return name in self._change.seen.maybe_replaced and is_plan(self._served[name].config)

    def _shield_members(self, ensemble: str) -> Iterator[Action]:
        """Loading an ensemble also loads each member whose folder has changed."""
        change = self._change
        for name in self._below(ensemble):
            if name not in self._served or name in self._overridden:
                continue
            served, file = self._served[name].config, self._files.get(name)
            differs = self._differs_from_disk(name)
            edited = (
                file and uses_tensorrt(served) and file.changed_at > file.versions_changed_at + ONE_DEPLOYMENT_SECONDS
            )
            if differs or (edited and not self._may_touch(name)):
                ours = bool(change.record.mitigation) or any(other.mitigation for other in change.seen.others)
                origin, current = change.origins[name].config, unmarked(served)
                if is_marked(served) and current == origin and not (ours or self._must_pin(name, ours)):
                    yield Hold(name, origin)
                else:
                    yield Hold(name, marked(self._pinned(name, current, ours), origin))
            elif edited and Load(name) not in self._done:
                yield Touch(name)

    def _below(self, ensemble: str) -> list[str]:
        return with_members([ensemble], self._members)[:-1]

    def _pinned(self, name: str, config: ModelConfig, ours: bool) -> ModelConfig:
        config = copy.deepcopy(config)
        if self._must_pin(name, ours):
            config.version_policy.specific.versions[:] = map(int, self._change.due(name))
        return config

    def _must_pin(self, name: str, ours: bool) -> bool:
        """With no repository the versions cannot be compared, so they stay pinned until the release."""
        if name not in self._served or self._deploys(name):
            return False
        if name not in self._files:
            return ours
        return self._change.coming(name, self._change.origins[name].config) != self._change.due(name)

    def _deploys(self, name: str) -> bool:
        """A release may bring in the engines that it has proof for, and a new one ends a served fallback or split."""
        change, record = self._change, self._change.record
        if name != record.model or record.action not in (None, "uncache"):
            return False
        hashes = hashes_of(change.seen.engines)
        ended = record.held and record.desired.wanted.action in ("fallback", "split") and change.has_successor
        hides_it = name in self._overridden or not (change.served and uses_tensorrt(change.served.config))
        return (ended and hides_it) or (bool(hashes) and hashes <= set(record.desired.proven))

    def _may_follow_disk(self, name: str) -> bool:
        """Whether a load from disk, once our edits are written, would bring only what is to be served anyway."""
        change = self._change
        if change.obstacle or name not in change.edits:
            return False
        return not any(
            self._is_staged(each) if each in change.edits else self._differs_from_disk(each)
            for each in with_members([name], self._members)
            if each in self._served
        )

    def _is_staged(self, name: str) -> bool:
        """The disk holds a deployment that Triton has not loaded, or lacks one that came through the API."""
        origin, file = self._change.origins[name].config, self._files[name]
        if not (origin == file.source.original or could_come_from(origin, file.source.original)):
            return True
        return not self._deploys(name) and (self._must_pin(name, True) or name in self._change.seen.replaced)

    def _differs_from_disk(self, name: str) -> bool:
        """Or may, where we cannot see its folder."""
        served = self._served[name]
        if (file := self._files.get(name)) is None:
            return not served.config.HasField("ensemble_scheduling")
        same_config = could_come_from(unmarked(served.config), file.source.current)
        return not same_config or self._change.coming(name) != served.versions

    def _may_touch(self, name: str) -> bool:
        return self._files[name].touchable and self._change.settings.edit_files
