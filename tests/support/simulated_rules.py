"""A simulated repository and Triton for the pure rules: a model `m` under an ensemble `e`.

As in Triton's source, a folder is read again only if it has changed, and an ensemble's load reads its members.
"""

import itertools
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path

from tests.support.quarantine import ensemble_config
from validator.core.settings import Settings
from validator.demo.toy_model import toy_config
from validator.quarantine.rules import actions as do
from validator.quarantine.rules import policy
from validator.quarantine.rules.decide import next_action
from validator.quarantine.rules.diff import Diff
from validator.quarantine.rules.loads import rebuilds_the_model
from validator.quarantine.rules.mitigations import fingerprint
from validator.quarantine.rules.observed import ConfigFile, Observed, Served
from validator.quarantine.rules.plan import Source
from validator.quarantine.rules.text import parse_plain, plain, without_our_edit
from validator.repository.config import parse_config
from validator.repository.config.marks import is_marked, with_nonce
from validator.repository.files import chosen_by_policy
from validator.state.record import Key, as_bytes

KEY = Key("m", "/models", "triton:8001", ("/models",))
SETTINGS = Settings(triton=KEY.triton)


@dataclass
class Folder:
    config: bytes
    engines: dict
    config_at: float = 0.0
    versions_at: dict = field(default_factory=lambda: {"1": 0.0})

    @property
    def changed_at(self):
        return max(self.config_at, *self.versions_at.values())


@dataclass
class Loaded:
    config: object
    engines: dict
    read_at: float


class Simulation:
    def __init__(self, mode="explicit", engine="bad-0", settings=SETTINGS):
        self.mode, self.settings, self._clock = mode, settings, itertools.count(1000, 2)
        self.disk = {
            "m": Folder(toy_config().encode(), {"1": engine}),
            "e": Folder(ensemble_config("m").encode(), {"1": None}),
        }
        self.record, self.edits, self.served = None, {}, {}
        self.taken = []
        self.restart()

    def now(self):
        return next(self._clock)

    def write(self, name, config):
        self.disk[name].config, self.disk[name].config_at = config, self.now()

    def put_engine(self, version, engine):
        self.disk["m"].engines[version], self.disk["m"].versions_at[version] = engine, self.now()

    def touch(self, name):
        self.disk[name].versions_at = dict.fromkeys(self.disk[name].engines, self.now())

    def restart(self):
        self.served = {}
        self.load("e")

    def load(self, name, override=None):
        if name == "e":
            self.load("m")
        folder, was = self.disk[name], self.served.get(name)
        if override is None and was and folder.changed_at < was.read_at:
            return
        config = parse_config(folder.config) if override is None else override
        config.name = name
        versions = list(map(str, chosen_by_policy(sorted(map(int, folder.engines)), config)))
        self.served[name] = Loaded(config, {version: folder.engines[version] for version in versions}, self.now())
        if "e" in self.served and self.limit("e") > self.limit("m"):
            del self.served["e"]

    def limit(self, name):
        return self.served[name].config.max_batch_size

    def change(self, record=None, **seen):
        folder = self.disk["m"]
        replaced = any(folder.engines[version] != engine for version, engine in self.served["m"].engines.items())
        served = {name: Served(plain(deepcopy(each.config)), tuple(each.engines)) for name, each in self.served.items()}
        files = {name: self._file(name) for name in self.disk}
        coming, as_served = (
            {v: folder.engines[v] for v in vs} for vs in ([*folder.engines][-1:], served["m"].versions)
        )
        usual = Observed(self.mode, files, served, coming, as_served, replaced=frozenset(["m"] * replaced))
        return Diff(record or self.record, replace(usual, **seen), self.settings)

    def want(self, mitigation):
        asked = policy.wanting(self.record, KEY, mitigation, "why", self.now())
        self.record = policy.about(policy.attempting(asked, mitigation), self.served["m"].engines.values())

    def reconcile(self):
        """Returns how it ended."""
        done = []
        while True:
            change = self.change()
            step = next_action(change, done, self.now())
            if isinstance(step, do.Done):
                record = step.applied_to(self.record)
                is_over = record.desired.phase == "released" and record.status.effect != "pending"
                self.record = None if is_over else record
                return step
            done.append(step)
            self.taken.append(f"{type(step).__name__} {step.model}")
            self.record = step.intent(self.record, self.now())
            self._perform(step, change)

    def _perform(self, step, change):
        match step:
            case do.Validate():
                config = change.file.source.original
                self.record = self.record.with_applied(
                    validated=fingerprint(config), original_limit=config.max_batch_size
                )
            case do.CountRevert():
                for edit in step.edits:
                    self._keep(edit)
            case do.KeepEdit():
                self._keep(step.edit)
            case do.WriteConfig():
                self.write(step.model, as_bytes(step.edit.written))
                self.touch(step.model)
                self._keep(step.edit)
                if self.mode == "poll":
                    self.load("e")
            case do.Touch() | do.Rearm():
                self.touch(step.model)
            case do.Override() | do.Load():
                config, was = getattr(step, "config", None), self.served.get(step.model)
                assert self.mode == "explicit"
                assert rebuilds_the_model(was and was.config, config)
                if config is None:
                    self.touch(step.model)
                self.load(step.model, with_nonce(config) if config and is_marked(config) else config)
            case _:
                assert isinstance(step, do.Settle | do.CompareEngines)

    def _keep(self, edit):
        self.edits[edit.path] = None if edit.original == edit.written else edit

    def _file(self, name):
        folder, path = self.disk[name], Path("/models", name, "config.pbtxt")
        recorded = self.edits.get(str(path))
        original = without_our_edit(folder.config, recorded)
        source = Source(parse_plain(folder.config), parse_plain(original))
        times = folder.config_at, min(folder.versions_at.values())
        return ConfigFile(path.parent, path, folder.config, original, source, recorded, tuple(folder.engines), *times)
