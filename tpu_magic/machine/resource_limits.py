"""The limits on locked memory and on the address space, under which libtpu cannot start."""

import resource
from dataclasses import dataclass

from tpu_magic.units import size


@dataclass(frozen=True)
class ResourceLimits:
    """In bytes; None is no limit. The cores inherit them."""

    locked_memory: int | None = None
    address_space: int | None = None

    def __str__(self) -> str:
        named = {"locked memory (memlock)": self.locked_memory, "address space": self.address_space}
        return ", ".join(f"{name} {'unlimited' if limit is None else size(limit)}" for name, limit in named.items())


def read_resource_limits() -> ResourceLimits:
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_AS))
    return ResourceLimits(*(None if limit == resource.RLIM_INFINITY else limit for limit in limits))
