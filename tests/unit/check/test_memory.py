"""What a check leaves behind in the process."""

import subprocess
import sys

_FRAGMENT = """
import re
from tests.support.in_process import TOY, check_standin
from validator.demo.standin import StandIn

def resident_mb():
    return int(re.findall(r"VmRSS:\\s*(\\d+)", open("/proc/self/status").read())[0]) // 1024

check_standin(StandIn(TOY))
blocks = [b"x" * 65536 for _ in range(3200)]
last = blocks.pop()  # It keeps the heap from shrinking.
blocks.clear()
before = resident_mb()
check_standin(StandIn(TOY))
print(before - resident_mb())
"""


def test_freed_memory_goes_back_to_the_system(pytestconfig):
    command = [sys.executable, "-c", _FRAGMENT]
    assert int(subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)) > 150
