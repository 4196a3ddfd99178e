"""Whether a process is still at work, in a phase that may take any time and reports no progress."""

import resource
import threading
import time
from contextlib import suppress

import psutil

from dflash_ddp.core.files import AWAITED_LOCKS

NOTICEABLE = 0.1  # seconds of a processor, or MiB to or from a disk


class Effort:
    """Of the main thread and of child processes, such as compilers; and the disk traffic of all threads.

    The other threads' processor time is left out, since NCCL's and the watchdog's own go on through a hang.
    """

    def __init__(self) -> None:
        self._main_thread = time.pthread_getcpuclockid(threading.get_ident())
        self._last = self._of_children = 0.0

    def has_grown(self) -> bool:
        """Since it last did."""
        usage = resource.getrusage(resource.RUSAGE_SELF)
        total = time.clock_gettime(self._main_thread) + (usage.ru_inblock + usage.ru_oublock) * 512 / 2**20
        if abs(total - self._last) < NOTICEABLE:  # Only then, since finding the children reads all of /proc.
            return bool(AWAITED_LOCKS) or self._children_have_worked()
        self._last = total
        return True

    def _children_have_worked(self) -> bool:
        total = 0.0
        for child in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                total += sum(child.cpu_times()[:4])
        if grown := abs(total - self._of_children) >= NOTICEABLE:
            self._of_children = total
        return grown
