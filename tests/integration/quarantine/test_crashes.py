"""`kill -9` before each write and each load in turn. A read changes nothing, so dying at one is no further case."""

import itertools
import multiprocessing
import os
import shutil
import signal
from contextlib import nullcontext

import numpy as np
import pytest
import tritonclient.grpc

from tests.support.product import client_infer, connect, wait_until
from tests.support.quarantine import (
    CACHE,
    LOAD_ALL,
    command,
    is_right,
    losing_no_request,
    on_disk,
    served,
    tree,
    write_nested,
)
from tests.support.versions import CACHED, IN_BATCHES, MODES, Deployed
from validator.triton.server import TritonServer

NESTED = ("m", "inner", "outer")
WRITES = ("fsync", "replace", "rename", "unlink", "utime")


def die_at(point, arguments, writes):
    """Runs in a child. Dying before each of these is also dying after the one before."""
    count = itertools.count()

    def deadly(function, counts=lambda *_: True):
        def wrapped(*given, **options):
            if counts(*given) and next(count) == point:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*given, **options)

        return wrapped

    for name in writes:
        setattr(os, name, deadly(getattr(os, name)))
    TritonServer._call = deadly(TritonServer._call, lambda _, method, *__: method == "RepositoryModelLoad")
    os._exit(command(*arguments)[0])


def survives(point, *arguments, writes=WRITES, codes=(0,)):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["validator.quarantine.manual", "tests.support.quarantine", "pytest"])
    child = context.Process(target=die_at, args=(point, arguments, writes))
    child.start()
    child.join()
    assert child.exitcode in (*codes, -signal.SIGKILL)
    return child.exitcode in codes


@pytest.fixture
def require_start(repository, start_triton, tmp_path):
    """Starts a Triton on a copy of the repository, once for each distinct content."""
    seen = []

    def require(then=lambda _: None):
        if (content := tree(repository)) not in seen:
            seen.append(content)
            copy = shutil.copytree(repository, tmp_path / f"crashed-{len(seen)}")
            triton = start_triton("none", CACHE, repository=copy)
            then(triton)
            triton.stop()
        return len(seen)

    return require


@pytest.mark.parametrize(
    "writes", [("replace",), pytest.param(WRITES, marks=pytest.mark.slow)], ids=["renames", "every write"]
)
def test_killed_at_each_write(repository, require_start, state, writes):
    write_nested(repository)
    before, flags = tree(repository), ("--offline", "--repository", repository, "--state-dir", state)
    cap, release = ("quarantine", "m", *flags), ("release", "--all", "--force", *flags)
    for point in itertools.count():
        finished = [survives(point, *cap, writes=writes)]
        require_start()
        assert command(*cap)[0] == 0
        assert (on_disk(repository, *NESTED), tree(repository).keys()) == ([1, 1, 1], before.keys())
        finished.append(survives(point, *release, writes=writes))
        require_start()
        assert (command(*release)[0], tree(repository)) == (0, before)
        if all(finished):
            break
    assert point > 10
    assert require_start() >= 4


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("writes", "mounted"),
    [
        ((), True),
        (("fsync", "replace", "utime"), True),
        (("replace",), False),
    ],
    ids=["loads", "every load and write", "every load and write, by override"],
)
def test_killed_at_each_call_the_sidecar_finishes_the_job(
    repository, start_triton, require_start, watch, state, writes, mounted
):
    write_nested(repository)
    before, triton = tree(repository), start_triton("explicit", CACHE, LOAD_ALL)
    flags = ("--triton", triton.address, "--state-dir", state, *("--repository", repository) * mounted)
    orders = {1: ("quarantine", "m", *flags), 8: ("release", "m", "--force", *flags)}
    for point in itertools.count():
        finished = []
        for limit, arguments in orders.items():
            finished.append(survives(point, *arguments, writes=writes))
            if writes:
                require_start()
            sidecar = watch(triton, repository=[repository] * mounted)
            assert all(entry.ready for entry in sidecar.server.index())
            sidecar.look()
            if served(sidecar.server, *NESTED) == [9 - limit] * 3:  # It died before it had recorded anything.
                assert not any(status.pending for status in sidecar.table.statuses().values())
                assert command(*arguments)[0] == 0
            assert served(sidecar.server, *NESTED) == [limit] * 3
            assert on_disk(repository, *NESTED) == [limit if mounted else 8] * 3
        assert tree(repository) == before
        if all(finished):
            break
    assert point >= 4


def answers_a_full_batch(triton):
    with tritonclient.grpc.InferenceServerClient(triton.address) as client:
        assert len(client_infer(client, "outer", np.ones((8, 64)))) == 8


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_a_split_killed_at_each_step_refuses_no_client(repository, start_triton, require_start, state):
    """Triton starts on whatever a crash leaves, and the command finishes the job when it is given again."""
    write_nested(repository)
    before, triton = tree(repository), start_triton("explicit", CACHE, LOAD_ALL)
    flags = ("--triton", triton.address, "--state-dir", state, "--repository", repository)
    split, release = ("quarantine", "m", "--action", "split", *flags), ("release", "--all", "--force", *flags)
    writes = ("replace", "rename", "rmdir")
    with losing_no_request(triton, "outer", rows=8), connect(triton) as server:
        for point in itertools.count():
            finished = [survives(point, *split, writes=writes)]
            require_start(answers_a_full_batch)
            assert command(*split)[0] == 0
            assert is_right(triton, "outer", 8)
            finished.append(survives(point, *release, writes=writes))
            require_start(answers_a_full_batch)
            assert (command(*release)[0], tree(repository)) == (0, before)
            assert sorted(entry.name for entry in server.index() if entry.ready) == sorted(NESTED)
            if all(finished):
                break
    assert point > 20


def finish(m, sidecar, version):
    def has_come_to(condition):
        sidecar.look()
        return condition()

    wait_until(lambda: has_come_to(lambda: m.folders == ["1", "rolled-back-2" if version == 1 else "2"]))
    m.settle(version)
    wait_until(lambda: has_come_to(lambda: not sidecar.table.statuses()["m"].pending))


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("mode", MODES)
def test_a_rollback_killed_at_each_step_loses_no_request(repository, start_triton, require_start, watch, state, mode):
    """The sidecar finishes whatever was recorded. The caches give it configs to write, as well as folders to move."""
    m = Deployed(repository, start_triton, state, mode, CACHED, CACHED)
    m.deploy(2, IN_BATCHES)
    before, release = tree(repository), ("release", "--all", "--force", *m.flags)
    orders = {1: ("quarantine", "m", "--action", "rollback", *m.flags), 2: release}
    with nullcontext() if mode == "none" else losing_no_request(m.triton, "m", "outer", rows=8):
        for point in itertools.count():
            finished = []
            for version, arguments in orders.items():
                finished.append(survives(point, *arguments, writes=("replace", "rename", "utime"), codes=(0, 3)))
                require_start(answers_a_full_batch)
                (sidecar := watch(m.triton, **m.settings)).look()
                if sidecar.table.record("m") is None or sidecar.table.record("m").held != (version == 1):
                    assert command(*arguments)[0] in (0, 3)  # It died before it had recorded anything.
                finish(m, sidecar, version)
            assert tree(repository) == before
            if all(finished):
                break
    assert point > 15
