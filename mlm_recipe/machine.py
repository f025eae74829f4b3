"""What this machine lets a process use, and how a worker process ends."""

import multiprocessing
import os
import signal
import threading
from pathlib import Path

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
CPU_QUOTA_FILE = Path("/sys/fs/cgroup/cpu.max")


def core_quota() -> int | None:
    """A container sees all of its host's cores, and work beyond its quota only waits."""
    try:
        quota, period = map(int, CPU_QUOTA_FILE.read_text().split())
    except (OSError, ValueError):  # no such file, or "max"
        return None
    return max(1, quota // period)


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, core_quota() or cores)


def follow_parent(*ignored: signal.Signals) -> None:
    """For a worker: leaves those signals to the parent, and ends with it even if it is killed."""

    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    for number in ignored:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()
