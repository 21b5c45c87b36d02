"""A forked worker ends with os._exit, so it goes through Python's own steps of exiting by hand."""

import atexit
import contextlib
import multiprocessing.util
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def exiting_like_python() -> Iterator[None]:
    atexit._clear()  # the parent's hooks are not ours to run
    atexit.register(multiprocessing.util._exit_function)  # type: ignore[attr-defined]
    yield
    # Threads first: that closes open process pools, for whose workers multiprocessing would wait for ever.
    threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
