"""A simulated Triton in this process, with the methods of `TritonServer`, on a real repository.

A folder is read again only if it has changed. An ensemble's load reads its members, and an ensemble is served only
while its members allow as much. A load resets the statistics, but a config that equals the served one, on a version
that has not changed, updates the model in place. It starts as with `--load-model=* --exit-on-error=false`.
"""

from collections import Counter
from copy import deepcopy
from dataclasses import dataclass, field

from validator.core.errors import NoListener, NotExplicit, NotServed, TritonError
from validator.repository.config import parse_config
from validator.repository.config.splitting import copied_versions, engine_behind
from validator.repository.config.traits import is_ensemble, members_of, model_file_name, uses_tensorrt
from validator.repository.files import chosen_by_policy
from validator.triton.server import IndexEntry, Look
from validator.triton.statistics import SentLog, Statistics


@dataclass
class Version:
    """One load of it."""

    content: bytes | None
    executions: Counter = field(default_factory=Counter)
    infer_ns: Counter = field(default_factory=Counter)
    was_checked: bool = False


@dataclass
class Model:
    config: object
    versions: dict
    dates: dict


@dataclass
class _Reading:
    config: object
    dates: dict
    files: dict | None = None


class SimulatedTriton:
    address = "simulated:8001"

    def __init__(self, repository, mode, host):
        self.mode, self._repository, self._host = mode, repository, host
        self.sent, self.updated_in_place, self.changes, self._requests = SentLog(), [], 0, 0
        self.start()

    def start(self):
        self.is_up, self.is_full = True, False
        self.served, self._read, self._reasons = {}, {}, {}
        self._build({name: self._reading(name) for name in self._folders()})

    def poll(self):
        if self.mode == "poll":
            folders = self._folders()
            for name in self._read.keys() - folders:
                self._drop(name)
                del self._read[name]
            self._build({name: reading for name in folders if (reading := self._reading(name))})

    def engine_of(self, name):
        """The version of an engine that answers under this name, and the largest batch that it can get."""
        if model := self.served.get(name):
            (number,) = model.versions
            if second := engine_behind(model.config):
                copied = copied_versions(model.config) or [number]
                model, number = self.served.get(second), number if number in copied else copied[-1]
        if model and uses_tensorrt(model.config) and number in model.versions:
            return model.versions[number], model.config.max_batch_size
        return None, 0

    def execute(self, version, size):
        self._requests += 1
        version.executions[size] += 1
        version.infer_ns[size] += 1000 + self._requests

    def version(self):
        return "2.51.0"

    def look(self):
        statistics, entries = self.statistics(), []
        for name in (folders := self._folders()):
            ready = self.served[name].versions if name in self.served else {}
            gone = {version: why for version, why in self._reasons.get(name, {}).items() if version not in ready}
            own = [IndexEntry(name, version, "READY", "") for version in ready]
            own += [IndexEntry(name, version, "UNAVAILABLE", why) for version, why in gone.items()]
            entries += sorted(own, key=lambda entry: entry.version) or [IndexEntry(name, "", "", "")]
        entries += [IndexEntry(each.name, each.version, "READY", "", True) for each in statistics]
        return Look([entry for entry in entries if not (entry.hidden and entry.name in folders)], statistics)

    def index(self):
        return self.look().entries

    def versions(self, name):
        return sorted((each.version for each in self.statistics() if each.name == name), key=int)

    def config(self, name, version="", timeout=None):
        return deepcopy(self._model(name, version).config)

    def statistics(self, name="", version=""):
        self._answer()
        models = {name: self._model(name, version)} if name else self.served
        return [
            _statistics(name, number, each)
            for name, model in models.items()
            for number, each in model.versions.items()
            if version in ("", number)
        ]

    def is_explicit(self):
        self._answer()
        return self.mode == "explicit"

    def infer(self, request, timeout=None):
        versions = self._model(request.model_name, request.model_version).versions
        with self.sent.sending([request]):
            self.execute(versions[request.model_version or max(versions, key=int)], request.inputs[0].shape[0])

    def load(self, name, config=None, files=None):
        self._require_explicit()
        readings, unread = {}, [name]
        while unread:
            each = unread.pop()
            if each == name and files:
                readings[each] = _Reading(deepcopy(config), {}, files)
            elif not (self._repository / each).is_dir():
                raise TritonError(f"failed to load '{name}', failed to poll from model repository", "INTERNAL")
            elif reading := self._reading(each, config if each == name else None):
                readings[each] = reading
            unread += members_of((readings.get(each) or self._read[each]).config)
        failed = self._build(readings)
        self._host.step()
        if name in failed or name not in self.served:
            raise TritonError(f"load failed for model '{name}': {failed.get(name, 'unloaded')}", "INVALID_ARGUMENT")

    def unload(self, name):
        self._require_explicit()
        self._drop(name)
        self._read.pop(name, None)
        self._build({})
        self._host.step()

    def _answer(self):
        self._host.require_alive()
        if not self.is_up:
            raise NoListener("cannot reach the simulated Triton", "UNAVAILABLE")

    def _require_explicit(self):
        if not self.is_explicit():
            raise NotExplicit("explicit model load / unload is not allowed if polling is enabled", "UNAVAILABLE")

    def _model(self, name, version):
        self._answer()
        if name not in self.served or version not in ("", *self.served[name].versions):
            raise NotServed(f"Request for unknown model: '{name}'", "NOT_FOUND")
        return self.served[name]

    def _folders(self):
        return sorted(path.name for path in self._repository.iterdir() if path.is_dir())

    def _reading(self, name, override=None):
        """None if there is nothing new."""
        folder, last = self._repository / name, self._read.get(name)
        dates = self._host.dates_in(folder)
        is_masked = sum("config.pbtxt".startswith(entry) for entry in dates) > 1
        is_same = last and not last.files and (is_masked or max(dates.values()) <= max(last.dates.values()))
        if override is None and is_same:
            return None
        config = parse_config((folder / "config.pbtxt").read_bytes()) if override is None else deepcopy(override)
        config.name = name
        return _Reading(config, dates)

    def _build(self, readings):
        """Returns why each model failed. One that fails to reload goes on serving, unless it is an ensemble."""
        before, failed = dict(self._read), {}
        self._read |= readings
        for name in (name for name, reading in readings.items() if not is_ensemble(reading.config)):
            try:
                self._serve(name)
            except (FileNotFoundError, MemoryError) as error:
                failed[name] = f"Internal: {type(error).__name__}"
                if name in self.served:
                    self._read[name] = before[name]  # So the next poll or load tries again.
                else:
                    self._reasons[name] = dict.fromkeys(self._versions(self._read.pop(name)), failed[name])
        for name in (name for name, reading in self._read.items() if is_ensemble(reading.config)):
            config = self._read[name].config
            members = [self.served.get(member) for member in members_of(config)]
            if not all(member and member.config.max_batch_size >= config.max_batch_size for member in members):
                self._drop(name)
            elif name not in self.served or (readings.keys() - failed) & {name, *members_of(config)}:
                self._serve(name)
        return failed

    def _versions(self, reading):
        names = {path.partition("/")[0] for path in reading.files or reading.dates}
        return list(map(str, chosen_by_policy(sorted(int(name) for name in names if name.isdigit()), reading.config)))

    def _serve(self, name):
        reading, was, versions = self._read[name], self.served.get(name), {}
        for number in self._versions(reading):
            if was and number in was.versions and _is_update(was, reading, number):
                versions[number] = was.versions[number]
                self.updated_in_place += [name] * uses_tensorrt(reading.config)
            else:
                versions[number] = Version(self._open(name, reading, number))
        if not versions:
            raise FileNotFoundError
        self._drop(name)
        self.served[name] = Model(reading.config, versions, reading.dates)
        self.changes += 1

    def _open(self, name, reading, number):
        config = reading.config
        if is_ensemble(config):
            return None
        if self.is_full:
            raise MemoryError
        if engine_behind(config):
            folder, _, file = config.default_model_filename.rsplit("/", 2)
            assert (self._repository / name / number / folder / number / file).exists(), "Triton would hang"
            return None
        path = f"{number}/{model_file_name(config)}"
        return reading.files[path] if reading.files else (self._repository / name / path).read_bytes()

    def _drop(self, name):
        if model := self.served.pop(name, None):
            self._reasons.setdefault(name, {}).update(dict.fromkeys(model.versions, "unloaded"))
            self.changes += 1


def _is_update(was, reading, number):
    def shape(config, dates):
        config = deepcopy(config)
        config.ClearField("instance_group")
        config.ClearField("version_policy")
        others = (name for name in dates if name != "config.pbtxt" and not name.isdigit())
        return config, {name: dates.get(name) for name in (number, *others)}

    return not is_ensemble(reading.config) and shape(was.config, was.dates) == shape(reading.config, reading.dates)


def _statistics(name, number, version):
    counts, ns = dict(version.executions), dict(version.infer_ns)
    rows, seconds = sum(size * count for size, count in counts.items()), {size: ns[size] / 1e9 for size in ns}
    return Statistics(name, number, rows, counts, seconds, 0, sum(counts.values()), sum(ns.values()) / 1e9, 0, ns)
