"""Counts TorchTPU's compiles, and gives it the caches with which a program compiles once for all runs."""

import contextlib
import os
import shutil
from pathlib import Path
from typing import Any, NamedTuple

from tpu_magic.machine.files import remove_least_used
from tpu_magic.protocol.job import Job

# TorchTPU keeps each named cache in a folder of this one, which lies in RAM.
SHARED_CACHES = Path("/dev/shm/torch_tpu_cache")
_SHARED_CACHE, _DISK_CACHE = "TORCH_TPU_TIER2_COMPILATION_CACHE", "TORCH_TPU_TIER3_COMPILATION_CACHE_ROOT"
# DataLoader workers need the rest of /dev/shm.
_SHARE_OF_SHM = 0.25


def use_compile_caches(job: Job) -> None:
    """Names TorchTPU's compile caches, unless the user has.

    In a world of one, TorchTPU shares no program between processes unless a cache is named.
    """
    if job.compile_cache:
        os.environ.setdefault(_DISK_CACHE, job.compile_cache)
    if os.environ.get(_SHARED_CACHE):
        return
    folder = SHARED_CACHES / f"tpu_magic-{job.layout.device}-{os.geteuid()}"
    with contextlib.suppress(OSError):  # TorchTPU would abort on a folder that it cannot make
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if folder.stat().st_uid == os.geteuid():
            os.environ[_SHARED_CACHE] = folder.name
            remove_least_used(folder, min(job.limits.compile_cache, shutil.disk_usage(folder).total * _SHARE_OF_SHM))


def shared_caches_size() -> int:
    total = 0
    for path in SHARED_CACHES.glob("*/*/*"):
        with contextlib.suppress(OSError):  # a run may be pruning it
            total += path.stat().st_size
    return total


class Counts(NamedTuple):
    """Holds one process's compile counts. A hit is a program that came from a cache."""

    started: int = 0
    finished: int = 0
    nanoseconds: int = 0
    hits: int = 0


class CompileCounts:
    """Reads the compile counts. Listing programs is slow, so it does that only while the counts may change."""

    def __init__(self, native: Any) -> None:
        self._native = native
        self._programs, self._counts, self._is_final = -1, Counts(), False

    def list_again(self) -> None:
        """Makes the next read list the programs. On a busy machine, a waiting one can twice look like a hit."""
        self._is_final = False

    def read(self) -> Counts:
        programs = self._native._get_cache_misses()
        if programs == self._programs and self._is_final:
            return self._counts
        stats = self._native._get_cache_stats()
        seconds = [took for entry in stats.per_entry_stats if (took := entry.compilation_duration.total_seconds())]
        hits = max(0, len(stats.per_entry_stats) - stats.num_compilations)
        counts = Counts(stats.num_compilations, len(seconds), int(sum(seconds) * 1e9), hits)
        # Two equal readings are needed, since a program that waits for the compiler's thread looks like a hit.
        self._is_final = (programs, counts) == (self._programs, self._counts) and counts.started == counts.finished
        self._programs, self._counts = programs, counts
        return counts
