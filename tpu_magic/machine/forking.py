"""Tries in a fork what could crash this process."""

import faulthandler
import os
import resource
import signal
import warnings
from collections.abc import Callable


def try_in_a_fork(question: Callable[[], object], seconds: int) -> int | None:
    """0 for yes, 1 for no or an exception, minus the signal that ended it, or None if there was no room for a fork."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about forking a process with threads
            pid = os.fork()
    except OSError:
        return None
    if pid == 0:
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(seconds)  # a fork can inherit a lock that nobody will release
            os._exit(0 if question() else 1)
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
