"""What one quarantine asks of the files and of Triton, and what stands in its way."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property

from google.protobuf import text_format

from validator.core.errors import Refused
from validator.core.settings import Settings
from validator.quarantine.rules.observed import ConfigFile, Observed
from validator.quarantine.rules.plan import Plan, Source, Step, make_plan, orphaned_ensembles
from validator.quarantine.rules.text import Origin, origin_of, with_our_edit
from validator.quarantine.rules.versions import Versions, chosen
from validator.repository.config import ConfigError, ModelConfig
from validator.repository.config.marks import is_marked, under_mark, unmarked
from validator.repository.config.splitting import engine_behind
from validator.repository.config.traits import is_ensemble, uses_tensorrt
from validator.state.patch import patch_of, unified_diff, upstream_patch
from validator.state.record import Edit, Quarantine, as_text

Engines = Mapping[str, str | None]
"""The hash of each version."""


class Diff:
    def __init__(self, record: Quarantine, seen: Observed, settings: Settings) -> None:
        self.record, self.seen, self.settings = record, seen, settings
        self.model = record.model
        self.file, self.served = seen.files.get(self.model), seen.served.get(self.model)
        self.versions = Versions(record, seen)

    @cached_property
    def on_disk(self) -> Plan:
        return self._plan({name: file.source for name, file in self.seen.files.items()})

    @cached_property
    def in_triton(self) -> Plan:
        served = self.seen.served
        return self._plan({name: Source(unmarked(served[name].config), self.origins[name].config) for name in served})

    @property
    def plan(self) -> Plan:
        """The one that describes the change best."""
        return self.on_disk if self.file and not self.by_override else self.in_triton

    @cached_property
    def origins(self) -> dict[str, Origin]:
        records = (self.record, *self.seen.others)
        mitigations = [each for record in records for each in (record.mitigation, record.applied.earlier) if each]
        return {
            name: origin_of(served.config, self.seen.files.get(name), mitigations, self.record)
            for name, served in self.seen.served.items()
        }

    @cached_property
    def edits(self) -> dict[str, Edit]:
        """What each file of the plan should hold."""
        return {step.model: self._edit(self.seen.files[step.model], step) for step in self.on_disk.steps}

    @cached_property
    def writes(self) -> list[str]:
        return [name for name, edit in self.edits.items() if edit.written != as_text(self.seen.files[name].content)]

    @property
    def unfinished(self) -> list[str]:
        """The models whose folders lack the change."""
        has_moves = self.versions.to_hide or self.versions.to_restore
        return list(dict.fromkeys([*self.writes, *[self.model] * bool(has_moves)]))

    @property
    def reverted(self) -> list[ConfigFile]:
        """Files that held our edit and have been overwritten without it."""
        files = (self.seen.files[name] for name in self.writes)
        return [file for file in files if file.recorded and file.recorded.written != as_text(file.content)]

    @cached_property
    def obstacle(self) -> str:
        """Why the files are not written."""
        return next(self._obstacles(), "")

    @property
    def may_load(self) -> bool:
        """A release that cannot be written is not served either, since the next start would undo it."""
        return self.seen.mode == "explicit" and (self.record.held or not (self.obstacle and self.unfinished))

    @property
    def by_override(self) -> bool:
        """And by nothing else."""
        return bool(self.obstacle and self.may_load and self.served)

    @property
    def is_outstanding(self) -> bool:
        """Whether the model itself lacks the change, in a file that we would write or as it is served."""
        return (self.model in self.unfinished and not self.by_override) or self.model in self.lagging

    @property
    def lagging(self) -> list[str]:
        """What Triton serves otherwise than planned."""
        plan = self.in_triton if self.seen.mode == "explicit" or not self.file else self.on_disk
        return [step.model for step in plan.steps if self.lags(step)]

    def lags(self, step: Step) -> bool:
        """In what matters of the target. Triton fills in much else by itself."""
        if step.model not in self.seen.served:
            return False
        served, target, record = self.seen.served[step.model].config, step.target, self.record
        is_released = step.model == self.model and record.action in (None, "uncache")
        former = (record.is_only_cache and record.applied.earlier) or record.desired.wanted
        if target.max_batch_size:
            limit_lags = served.max_batch_size != target.max_batch_size
        else:  # All that we know of a value left to Triton is that ours must be gone.
            limit_lags = is_released and 0 < served.max_batch_size == former.limit < record.applied.original_limit
        if target.platform or target.backend:
            backend_lags = uses_tensorrt(served) != uses_tensorrt(target)
        else:
            backend_lags = is_released and former.action == "fallback" and not uses_tensorrt(served)
        backend_lags |= engine_behind(served) != engine_behind(target)
        versions_lag = self.due(step.model) != self.seen.served[step.model].versions
        cache_lags = served.response_cache.enable != target.response_cache.enable
        return limit_lags or backend_lags or versions_lag or cache_lags

    def due(self, name: str) -> tuple[str, ...]:
        """The versions that a served model should have."""
        return self.versions.due if name == self.model else self.seen.served[name].versions

    def coming(self, name: str, config: ModelConfig | None = None) -> tuple[str, ...]:
        """The versions that a load would bring, by the file's config unless another is given."""
        if (file := self.seen.files.get(name)) is None:
            return ()
        return chosen(file.versions, config or file.source.original)

    @property
    def engines(self) -> Engines:
        """Those that the mitigation bears on: the served ones, unless they are gone from the disk."""
        served = self.seen.served_engines
        return served if hashes_of(served) else self.seen.engines

    @property
    def protected_versions(self) -> list[str]:
        """Those that will be served with the mitigation, now or after a restart."""
        return sorted({*self.engines, *(() if self.obstacle else self.seen.engines)}, key=int)

    def are_new(self, engines: Engines) -> bool:
        """Never under a rollback, which holds no new engine back and so need not give way to one."""
        hashes, known = hashes_of(engines), self.record.desired.engines
        return bool(hashes and known) and hashes.isdisjoint(known) and self.record.action != "rollback"

    @property
    def has_successor(self) -> bool:
        """A load would bring only other engines, which the quarantine is not about."""
        return self.are_new(self.seen.engines)

    @property
    def became_ensemble(self) -> bool:
        """As after some repairs. The engines inside it have names, checks and quarantines of their own."""
        return bool(self.record.desired.engines and self.served and is_ensemble(self.served.config))

    def patches(self) -> dict[str, str]:
        """For the user to deploy, by path."""
        mitigation = self.record.mitigation
        left_out = self.model if mitigation and mitigation.needs_files else None
        return {edit.path: upstream_patch(edit) for name, edit in self._unwritten.items() if name != left_out}

    def as_text(self) -> str:
        if self.by_override or not self.edits:
            return "".join(served_diff(step) for step in self.in_triton.steps if self.lags(step))
        return "".join(map(patch_of, self._unwritten.values()))

    @property
    def _unwritten(self) -> dict[str, Edit]:
        """From the files as they are."""
        names = () if self._spares_successor else self.writes
        return {name: replace(self.edits[name], original=as_text(self.seen.files[name].content)) for name in names}

    @property
    def unseen_ensemble(self) -> str:
        """A change that left one out would stop Triton from starting."""
        if unseen := [name for name in self.in_triton.ensembles if name not in self.edits]:
            return f"the ensemble {unseen[0]} holds it and is in none of the folders given with --repository"
        return ""

    def _plan(self, sources: dict[str, Source]) -> Plan:
        others = [other.model for other in self.seen.others if other.mitigation]
        files = {name: file.source for name, file in self.seen.files.items()}
        orphans = () if self.record.held else orphaned_ensembles(files, [self.model, *others])
        return make_plan(self.model, self.record.mitigation, sources, others, orphans)

    def _edit(self, file: ConfigFile, step: Step) -> Edit:
        if step.ours and step.target == file.source.current:
            return file.edit(file.content)
        was, served_at = file.source.original.max_batch_size, self.record.applied.original_limit
        if self.record.is_only_cache and step.target.max_batch_size == was:
            comment = "response_cache was on. It may hold the answers of a faulty engine."
        elif step.model != self.model:
            comment = f"max_batch_size was {was}. This ensemble holds a quarantined model."
        else:
            limit = was or (f"not set ({served_at} as served)" if served_at else "not set")
            instead = ", served by TensorRT" if self.record.action in ("fallback", "split") else ""
            comment = f"max_batch_size was {limit}{instead}. Quarantined: {self.record.desired.reason}"
        try:
            return file.edit(with_our_edit(file.original, step.target, comment if step.ours else None), step.ours)
        except ConfigError as error:
            raise Refused(f"{file.path}: {error}") from None

    @property
    def _spares_successor(self) -> bool:
        return bool(self.record.mitigation and self.served and self.model in self.writes and self.has_successor)

    def _obstacles(self) -> Iterator[str]:
        files, held = self.seen.files, self.record.held
        if not self.unfinished:
            if not self.file:
                yield f"no repository that holds {self.model} was given with --repository"
            return
        if self._spares_successor:
            yield f"version {self.coming(self.model)[-1]} on disk is another engine, whose config is left alone"
        if held and not self.settings.edit_files:
            yield "`edit_files` is false"
        yield from filter(None, (files[name].unwritable for name in self.unfinished))
        if self.versions.to_hide and self.seen.unmovable:
            yield self.seen.unmovable
        if self._would_update_in_place():
            yield (
                f"we may not touch the version folders in {files[self.model].folder}, so Triton could update the "
                "model in place, which crashes its TensorRT backend"
            )
        for name in self.edits if held and not self.record.key.config_name else ():
            served = self.seen.served.get(name)
            for variant, limit in files[name].variants.items() if files[name].content == files[name].original else ():
                if served is None or limit in (0, under_mark(served.config).max_batch_size):
                    yield (
                        f"Triton may be reading {variant}; set `model_config_name` to its --model-config-name, "
                        "or to `default` if it has none"
                    )
        if held and self.unseen_ensemble:
            yield self.unseen_ensemble

    def _would_update_in_place(self) -> bool:
        """A new file that says what is served already does, as after an undo, unless the versions are new too."""
        own = self.on_disk.own
        if not (own and self.file and self.served) or self.file.touchable or self.seen.mode == "none":
            return False
        could_be_undone = self.seen.mode == "poll" and self.record.mitigation is not None
        says_the_same = not self.lags(own) and not is_marked(self.served.config)
        return self.model in self.unfinished and (says_the_same or could_be_undone)


def hashes_of(engines: Engines) -> set[str]:
    """Empty unless all are known."""
    return set(filter(None, engines.values())) if all(engines.values()) else set()


def served_diff(step: Step) -> str:
    before, after = (text_format.MessageToString(config) for config in (step.source.current, step.target))
    return unified_diff(f"{step.model} (as served)", before, after)
