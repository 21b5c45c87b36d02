"""Reads the limits on locked memory, address space and open files, which can keep libtpu or a job from starting."""

import os
import resource
from dataclasses import dataclass

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import DiagnosedError
from tpu_magic.units import size


@dataclass(frozen=True)
class ResourceLimits:
    """Holds the limits that the cores inherit, in bytes. None means no limit."""

    locked_memory: int | None = None
    address_space: int | None = None

    def __str__(self) -> str:
        named = {"locked memory (memlock)": self.locked_memory, "address space": self.address_space}
        return ", ".join(f"{name} {'unlimited' if limit is None else size(limit)}" for name, limit in named.items())


def read_resource_limits() -> ResourceLimits:
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_AS))
    return ResourceLimits(*(None if limit == resource.RLIM_INFINITY else limit for limit in limits))


def require_descriptors(needed: int, refusal: type[DiagnosedError]) -> None:
    """Raises unless so many files can be opened. Call it first, since running out half way would leave some open."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    try:
        free = limit - sum(int(fd) < limit for fd in os.listdir("/proc/self/fd"))
    except OSError:  # listing them takes one
        free = 0
    if free < needed:
        message = f"This process may open only {free} more files, of {limit} in all, and {needed} are needed."
        raise refusal(finding("too-many-files", message))
