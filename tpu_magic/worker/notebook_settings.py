"""Applies the notebook's environment, directory, import path and process state to a job's processes.

A job takes on all of them as it starts, and kept cores then follow what has changed. This module also divides the
host's CPUs among the cores.
"""

import contextlib
import importlib
import os
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from tpu_magic.protocol.frames import is_library
from tpu_magic.protocol.job import Job, ProcessChanges, Program
from tpu_magic.transfer.to_cores.process_state import restore_random_states
from tpu_magic.worker.reporting.tracker_calls import forward_wandb


def adopt_environment(environment: Mapping[str, str], withheld: Mapping[str, str]) -> None:
    """Replaces this process's environment.

    `withheld` are the notebook's variables that would break the runtime's start.

    The runtime does not find them. The user's code can still read or remove one by its name, as TPU tutorials do.
    """
    for name in os.environ.keys() - environment.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in environment.items() if os.environ.get(name) != value})
    if not withheld:
        return

    visible = dict(withheld)

    def is_visible(name: object) -> bool:
        if name not in visible:
            return False
        caller = sys._getframe(3 if sys._getframe(2).f_code is os.getenv.__code__ else 2)
        return not is_library(caller.f_code.co_filename)

    class Environment(os._Environ):
        """Has the withheld variables for the user's code alone."""

        def __getitem__(self, name: str) -> str:
            return visible[name] if is_visible(name) and name not in self else super().__getitem__(name)

        def __contains__(self, name: object) -> bool:
            return super().__contains__(name) or is_visible(name)

        def get(self, key: str, default: Any = None) -> Any:
            return super().get(key, visible[key] if is_visible(key) else default)

        def __delitem__(self, name: str) -> None:
            visible.pop(name, None)
            if name in self or name not in withheld:  # two cores of one process may both delete it
                super().__delitem__(name)

        def pop(self, name: str, /, *default: object, **keyword: object) -> object:  # type: ignore[override]
            if name in withheld and name not in self:
                visible.pop(name, None)
                return withheld[name]
            return super().pop(name, *default, **keyword)

    os.environ.__class__ = Environment


def become_the_notebook(job: Job, program: Program) -> None:
    # If RAM runs out faster than the guard can act, the system should take a core and not the kernel.
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
    adopt_environment(job.environment, job.withheld)
    if "inline" in os.environ.get("MPLBACKEND", ""):
        os.environ["MPLBACKEND"] = "module://tpu_magic.worker.reporting.matplotlib_backend"
        if matplotlib := sys.modules.get("matplotlib"):
            matplotlib.rcParams["backend"] = os.environ["MPLBACKEND"]
    sys.path[:] = []
    sys.argv[:] = program.argv or [""]
    follow_the_notebook(ProcessChanges(job.directory, job.path, process_state=job.process_state, is_reseeded=True))


def follow_the_notebook(changes: ProcessChanges) -> None:
    """Applies the notebook's changes. All else stays as the cells on kept cores have left it."""
    if changes.directory is not None:
        os.chdir(changes.directory)
    if changes.path is not None:
        sys.path[:] = [*(entry for entry in sys.path if entry not in changes.path), *changes.path]
    for name, value in changes.environment.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    importlib.invalidate_caches()
    if changes.process_state:
        process_state = pickle.loads(changes.process_state)
        process_state.apply_to_process()
        if changes.is_reseeded:
            restore_random_states(process_state.random_states)
        if process_state.has_wandb_run:
            forward_wandb()


def share_cpu_threads(cores: int) -> None:
    """Divides torch's CPU threads among the cores, unless the user has set OMP_NUM_THREADS.

    Each core would otherwise take a pool for the whole machine.
    """
    if cores > 1 and not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(max(1, torch.get_num_threads() // cores))
