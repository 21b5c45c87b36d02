"""The default process group, which every core has before the cell starts."""

import datetime
import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from tpu_magic.backends.torch_tpu.environment import DEVICE
from tpu_magic.backends.torch_tpu.host_group import HostGroup
from tpu_magic.backends.torch_tpu.pod_store import PodStore
from tpu_magic.patching import Feature, substitute, wrap
from tpu_magic.worker.seat import Seat

# The watchdog judges a wait, and names its cause.
_FOR_EVER = datetime.timedelta(days=365)
# The group's store, since torch does not keep one alive that is written in Python.
_joined: list[Any] = []


def wrap_in_both(name: str, wrapper: Callable[..., Any], required_for: Feature) -> None:
    """A function from the notebook arrives by the name of the module that defines it."""
    wrap(f"torch.distributed.distributed_c10d:{name}", wrapper, required_for)
    substitute(f"torch.distributed:{name}", lambda _: getattr(dist.distributed_c10d, name), required_for)


def install() -> None:
    wrap_in_both("init_process_group", _unless_joined, Feature.TRAINING)
    wrap_in_both("destroy_process_group", _unless_ours, Feature.TRAINING)


def join(seat: Seat, store: str, device: str) -> None:
    if os.environ[DEVICE] == "plugin":
        dist.Backend.register_backend("tpu_dist", HostGroup, devices=["tpu"])
    place = {"rank": seat.rank, "world_size": seat.world_size}
    backend = "tpu_dist" if device == "tpu" else "gloo"
    opened = PodStore(seat.job.pod) if seat.job.pod else dist.FileStore(store, seat.world_size)
    dist.init_process_group(backend, store=opened, timeout=_FOR_EVER, **place)
    _joined.append(opened)


def _unless_joined(initialize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Code that was written for torchrun begins with this call, and ends with the next."""
    if not _joined:
        initialize(*args, **kwargs)


def _unless_ours(destroy: Callable[..., None], group: Any = None) -> None:
    if not _joined or group not in (None, dist.group.WORLD):
        destroy(group)
