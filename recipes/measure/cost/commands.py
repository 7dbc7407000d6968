"""Runs a command in its own process and measures it. It imports no model library: a child's peak memory
starts from its parent's."""

import os
import resource
import subprocess
import sys
import time


def measured(*arguments: object) -> dict[str, float]:
    """Run Python with these arguments. Its stdout is dropped, and its stderr is shown."""
    started = time.perf_counter()
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"This step failed: {' '.join(map(str, arguments))}")
    return {
        "seconds": time.perf_counter() - started,
        "cpu_seconds": usage.ru_utime + usage.ru_stime,
        "peak_mb": megabytes(usage),
    }


def megabytes(usage: resource.struct_rusage) -> float:
    """The peak memory, which macOS gives in bytes and Linux in KiB."""
    return usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def warpedit(*arguments: object) -> dict[str, float]:
    return measured("-m", "warpedit", *arguments)
