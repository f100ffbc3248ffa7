"""The peak resident memory of the real `check`. The reference runs in a process of its own, which is not counted."""

import re
import subprocess
import sys
from pathlib import Path

from benchmarks.rig import MB, WIDE_LIMIT, WIDE_ROW, scratch_triton, write_wide_model
from benchmarks.table import Row
from validator.core.errors import ExitCode
from validator.demo.local_triton import LocalTriton
from validator.demo.standin import Fault, StandIn
from validator.demo.toy_model import toy_onnx, write_model

# A parent's view, ru_maxrss, would include the reference and this process's own size at the fork.
_CHECK = """
import atexit, pathlib, validator.cli.main
atexit.register(lambda: print(pathlib.Path("/proc/self/status").read_text()))
validator.cli.main.main()
"""
_WIDE_BYTES = 2 * WIDE_LIMIT * WIDE_ROW * 4
_CASES = (
    ("small", "small rows", 2 * 8 * 64 * 4, ExitCode.OK),
    ("healthy", "4 MB rows, healthy", _WIDE_BYTES, ExitCode.OK),
    ("faulty", "4 MB rows, faulty, writing HTML and evidence", _WIDE_BYTES, ExitCode.FAULTY),
    ("huge", "50 MB rows at limit 4, healthy", 2 * 4 * 50 * MB, ExitCode.OK),
)


def run() -> list[Row]:
    rows = []
    with scratch_triton() as triton:
        write_model(triton.repository, "small", StandIn(toy_onnx()))
        write_wide_model(triton.repository, "healthy")
        write_wide_model(triton.repository, "faulty", Fault(from_size=9, rows="last"))
        write_wide_model(triton.repository, "huge", row=50 * MB // 4, limit=4)
        triton.start()
        for model, label, exchanged, code in _CASES:
            peak, allowed = _peak_bytes(triton, model, code), 300 * MB + 5 * exchanged
            measured = f"{peak / MB:.0f} MB of {allowed / MB:.0f} MB"
            rows.append(Row(f"Peak memory, {label}", "300 MB + 5 x (request + reply)", measured, peak <= allowed))
    return [
        *rows,
        Row("Memory that `serve` keeps after three models with 10 MB rows", "", f"{_kept_bytes() / MB:.0f} MB", None),
    ]


def _kept_bytes() -> int:
    with scratch_triton() as triton:
        for name in "abc":
            write_wide_model(triton.repository, name, row=10 * MB // 4, limit=4)
        triton.start()
        flags = ["--triton", triton.address, "--repository", triton.repository, "--state-dir", triton.scratch / "state"]
        command = [sys.executable, "-m", "validator", "serve", "--listen", "127.0.0.1:0", *map(str, flags)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as serve:
            try:
                verdicts = (line for line in serve.stderr or () if " version 1 is " in line)
                if not all(" is healthy" in next(verdicts) for _ in range(3)):
                    raise RuntimeError("a sound model was not healthy")
                return _bytes_of("VmRSS", Path(f"/proc/{serve.pid}/status").read_text())
            finally:
                serve.terminate()


def _bytes_of(field: str, status: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+) kB", status)[0])


def _peak_bytes(triton: LocalTriton, model: str, expected: ExitCode) -> int:
    flags = ["--triton", triton.address, "--repository", triton.repository, "--model", model, "--seed", "1"]
    flags += ["--html", triton.scratch / "page.html", "--evidence", triton.scratch / "evidence"]
    check = subprocess.run(
        [sys.executable, "-c", _CHECK, "check", *map(str, flags)], capture_output=True, text=True, check=False
    )
    if check.returncode != expected:
        raise RuntimeError(f"the check of {model} exited with {check.returncode}:\n{check.stdout}{check.stderr}")
    return _bytes_of("VmHWM", check.stdout)
