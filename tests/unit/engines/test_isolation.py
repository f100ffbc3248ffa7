import os
import time

import pytest

from validator.core.errors import UsageError
from validator.engines.isolation import ChildFailed, Stopped, call_isolated
from validator.engines.recipe import read_recipe


def test_the_answer_comes_from_another_process():
    assert call_isolated(os.getppid, seconds=60) == os.getpid()


def test_our_own_errors_cross_unchanged(tmp_path):
    with pytest.raises(UsageError, match="cannot read the recipe"):
        call_isolated(read_recipe, tmp_path / "absent.json", seconds=60)


def test_a_crash_a_hang_and_a_stop_each_cost_one_call():
    with pytest.raises(ChildFailed, match="Aborted"):
        call_isolated(os.abort, seconds=60)
    with pytest.raises(ChildFailed, match="ValueError: invalid literal"):
        call_isolated(int, "x", seconds=60)
    with pytest.raises(ChildFailed, match="took over"):
        call_isolated(time.sleep, 600, seconds=0.2)
    with pytest.raises(Stopped):
        call_isolated(time.sleep, 600, seconds=600, stop=lambda: True)
