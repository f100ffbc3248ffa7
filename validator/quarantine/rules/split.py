"""When a model can be split, and the steps that put its engine behind the splitter and take it away again."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from validator.core.errors import Refused
from validator.quarantine.rules.actions import (
    SOON,
    Action,
    AddSecondModel,
    Done,
    FillPlaceholder,
    LeavePlaceholder,
    Load,
    Reject,
    RemoveSecondModel,
    Resplit,
)
from validator.quarantine.rules.backends import require_python
from validator.quarantine.rules.diff import Diff, hashes_of
from validator.quarantine.rules.observed import ConfigFile
from validator.quarantine.rules.progress import pending
from validator.repository.config import ModelConfig, parse_config
from validator.repository.config.splitting import engine_behind
from validator.repository.config.traits import type_name
from validator.state.record import Mitigation, as_bytes

_FOLDER_GONE = (
    "Its folder is gone, and Triton still serves the split from memory. "
    "Release again once it is unloaded, or its folder is back."
)
_HIDDEN = (
    "a new engine is on disk, and no load brings it while the split serves its copy of the old one. "
    "Run `canary --json REPORT`, then `release --verified REPORT`; or deploy it with its own config"
)


def require_splittable(change: Diff) -> ConfigFile:
    """Returns the model's file."""
    if _hides_an_engine(change, change.record.applied.earlier):
        raise Refused(_HIDDEN)
    if change.file is None or change.obstacle:
        raise Refused(f"a split must write to the repository, and {change.obstacle}. Use `cap`")
    for config in (change.file.source.original, *([change.served.config] if change.served else [])):
        if feature := _indivisible(config):
            raise Refused(f"its requests cannot be cut into rows: {feature}. Use another action")
    if change.seen.mode == "explicit" and change.served:
        if change.origins[change.model].is_foreign:
            raise Refused(f"Triton serves it with another config than {change.file.path}; load that one, or use `cap`")
        is_waiting = change.seen.engines.keys().isdisjoint(change.served.versions)
        if is_waiting and (coming := hashes_of(change.seen.engines)) and coming.isdisjoint(change.engines.values()):
            raise Refused("a split would deploy the version that waits on disk; load that one, or use `cap`")
    if not re.fullmatch(r"[\w.-]+", change.model, re.ASCII):
        raise Refused("Triton's Python backend takes only names of ASCII letters, digits, `_`, `.` and `-`. Use `cap`")
    require_python(change)
    return change.file


def following_deployments(change: Diff, split: Mitigation, now: float) -> Iterator[Action | Done]:
    """The splitter serves only the engines that were copied."""
    if _hides_an_engine(change, split) or not hashes_of(change.seen.engines):
        return
    if change.has_successor:
        yield Reject(change.model, "a new engine was deployed, which the split would hide")
    applied = change.record.applied
    if change.seen.engines == split.hashes:
        return
    if not (applied.obstacle and now < applied.retry_at):
        yield Resplit(change.model)
    elif change.file and not engine_behind(change.file.source.current):
        yield pending(change, "The split has a copy of another engine, so it is not put back.", applied.retry_at - now)


def awaiting_release(change: Diff) -> Iterator[Done]:
    record = change.record
    if not change.lagging and _hides_an_engine(change, record.mitigation):
        yield pending(change, f"The split is in effect, but {_HIDDEN}.")
    if record.applied.second_folders and not (record.mitigation or change.file):
        yield Done(replace(pending(change, _FOLDER_GONE).status, folder_gone=True))


def is_amended(file: ConfigFile) -> bool:
    """A splitter's config, with an edit that lasts. That takes a new copy of the engine, and undoes nothing."""
    engine, recorded = engine_behind(file.source.current), file.recorded
    if not (engine and recorded):
        return False
    original, written = (parse_config(as_bytes(text) or b"") for text in (recorded.original, recorded.written))
    return engine == engine_behind(written) and file.source.original != original


def _hides_an_engine(change: Diff, split: Mitigation | None) -> bool:
    """In explicit mode, no call tells a plan that the operator has loaded from one that is only waiting."""
    if not (split and split.hashes and change.seen.mode == "explicit" and change.served):
        return False
    is_replaced = any(split.hashes.get(version, sha256) != sha256 for version, sha256 in change.seen.engines.items())
    return bool(engine_behind(change.served.config)) and (is_replaced or change.has_successor)


def serving_the_engine(change: Diff, name: str, now: float) -> Iterator[Action | Done]:
    """Under its second name, before the splitter sends anything there."""
    seen, settings, applied = change.seen, change.settings, change.record.applied
    if not seen.has_split_files:
        yield AddSecondModel(change.model)
    is_held = name in seen.placeholders
    if name in seen.placeholders_on_disk:
        if may_poll(change) and not is_held and now - applied.changed_at < settings.poll_wait:
            yield pending(change, f"Waiting for Triton's next poll, to load {name}.", SOON)
        yield FillPlaceholder(name, is_held)
    if name in seen.served or not change.served or seen.mode in ("offline", "none"):
        return
    polls = seen.mode == "poll" or is_held
    if seen.mode == "explicit":
        yield Load(name)
    if seen.second_failure and applied.trying:
        yield Reject(change.model, f"Triton could not load the capped engine: {seen.second_failure}")
    # Where it is not known to poll, only a load under way shows that it does.
    patience = settings.poll_wait + settings.load_timeout * (polls or name in seen.loading)
    if now - applied.changed_at < patience:
        yield pending(change, f"Waiting for Triton to load the capped engine, as {name}.", SOON)
    if polls and applied.trying:
        yield Reject(change.model, f"Triton did not load {name} within {patience:.0f} s; its log has the cause")
    if seen.mode != "auto" or polls or seen.second_failure:
        yield pending(change, f"Triton does not serve the capped engine, {name}; its log has the cause.", 30)


def may_poll(change: Diff) -> bool:
    """And so would load a placeholder, whose member must be served and stay on disk."""
    return change.seen.mode in ("poll", "auto") and bool(change.served and change.file)


def retiring_engines(change: Diff, now: float) -> Iterator[Action | Done]:
    """Those that no splitter names, on disk or in a Triton that would notice."""
    mitigation, served = change.record.mitigation, change.served if change.seen.mode != "none" else None
    configs = (change.file and change.file.source.current, served and served.config)
    in_use = {mitigation and mitigation.second_name, *(engine_behind(config) for config in configs if config)}
    settings, applied = change.settings, change.record.applied
    may_be_polled = change.seen.mode == "offline" and settings.control_mode in ("auto", "poll")
    for name in (Path(folder).name for folder in applied.second_folders):
        if name not in in_use:
            is_served = may_poll(change) and name in change.seen.served and change.record.action != "unload"
            if is_served and name not in change.seen.placeholders_on_disk:
                yield LeavePlaceholder(name)
            if (may_be_polled or is_served) and now - applied.changed_at < settings.poll_wait:
                yield pending(change, f"{name} stays until a polling Triton would have stopped using it.", SOON)
            yield RemoveSecondModel(name)


def _indivisible(config: ModelConfig) -> str | None:
    if config.HasField("sequence_batching"):
        return "it is a sequence model, whose state belongs to one request's slot"
    if config.model_transaction_policy.decoupled:
        return "it streams its replies"
    if config.batch_output or any(tensor.allow_ragged_batch for tensor in config.input):
        return "it takes ragged inputs"
    for tensor in (*config.input, *config.output):
        if tensor.is_shape_tensor or tensor.is_non_linear_format_io:
            return f"{tensor.name} is a shape tensor or has a non-linear format"
        if type_name(tensor.data_type) == "TYPE_STRING":
            return f"{tensor.name} is text"
    return None
