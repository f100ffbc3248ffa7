"""A simulated clock, for files too, and a simulated `kill -9` and full disk."""

import errno
import os
import threading
import time
from pathlib import Path

from validator.core import files
from validator.serve import loads

_START_NS = 4 * 10**18
"""Ahead of every real date, so each touch by `date_after` sets a new one, however coarse the kernel's clock is."""
_TICK_NS = 10**4


class Killed(BaseException):
    pass


def _on_this_thread(simulated, real):
    """A thread that an earlier test left behind must not move the clock, or poll."""
    owner = threading.get_ident()
    return lambda *given: (simulated if threading.get_ident() == owner else real)(*given)


class SimulatedHost:
    def __init__(self, monkeypatch, repository):
        self._repository, self._ns, self._dates = repository, _START_NS, {}
        self._stamp, engine = files.Stamp, loads.LoadedModel
        self.each_second, self.is_disk_full = lambda: None, False
        self.steps_left = None
        """How many durable steps the process may still take. None for no end."""
        for name, simulated in (("time", self.now), ("monotonic", self.now), ("sleep", self.sleep)):
            monkeypatch.setattr(time, name, _on_this_thread(simulated, getattr(time, name)))
        monkeypatch.setattr(loads, "LoadedModel", lambda *given, **more: engine(*given, **more, seen_at=self.now()))
        monkeypatch.setattr(files, "Stamp", self._dated)
        monkeypatch.setattr(os, "fsync", lambda _: self._fsync())
        # A process that is killed runs no `finally`.
        monkeypatch.setattr(os, "utime", self._while_alive(os.utime))
        monkeypatch.setattr(Path, "unlink", self._while_alive(Path.unlink))

    def now(self):
        self._ns += _TICK_NS
        return self._ns / 1e9

    def sleep(self, seconds):
        if seconds:
            self.dates_in(self._repository)
            before, self._ns = self._ns, self._ns + int(seconds * 1e9)
            if before // 10**9 < self._ns // 10**9:
                self.each_second()

    def step(self):
        if self.steps_left is not None:
            self.steps_left -= 1
        self.require_alive()

    def require_alive(self):
        if self.steps_left is not None and self.steps_left < 0:
            raise Killed

    def touch(self, path):
        os.utime(path, (self.now(),) * 2)

    def dates_in(self, folder):
        """The newest date in each of its entries."""
        with os.scandir(folder) as entries:
            return {each.name: max(self._dates_of(each)) for each in entries}

    def _fsync(self):
        self.step()
        if self.is_disk_full:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _dates_of(self, entry):
        yield files.stamp(entry).changed_ns
        if entry.is_dir(follow_symlinks=False):
            yield from self.dates_in(entry.path).values()

    def _dated(self, inode, size, *real_dates):
        """No call sets a ctime. So a change is dated when it is first seen, and all are seen before time passes."""
        if (key := (inode, size, *real_dates)) not in self._dates:
            self.now()
            self._dates[key] = self._stamp(inode, size, self._ns, self._ns)
        return self._dates[key]

    def _while_alive(self, function):
        def call(*given, **more):
            self.require_alive()
            return function(*given, **more)

        return call
