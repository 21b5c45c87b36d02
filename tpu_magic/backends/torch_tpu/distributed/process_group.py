"""Sets up the default process group, which every core has before the cell starts.

`HostGroup` stands in for `tpu_dist` on XLA's CPU plug-in, which has no collectives. `PodStore` lets the ranks of a pod
find each other through the hosts' actors, since torch's own store listens on a port that anybody can use.
"""

import datetime
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_leaves, tree_map_only

from tpu_magic.backends.torch_tpu.environment import DEVICE
from tpu_magic.ipc.exchange import ask
from tpu_magic.patching import Feature, substitute, wrap
from tpu_magic.protocol.job import Pod
from tpu_magic.worker.core import Core

# Each writes its first argument. Later releases of torch have more names for the same.
_METHODS = """
    allreduce allreduce_coalesced broadcast reduce barrier send recv gather gather_single scatter
    allgather _allgather_base all_gather_single allgather_into_tensor_coalesced all_gather_single_coalesced
    reduce_scatter _reduce_scatter_base reduce_scatter_single reduce_scatter_tensor_coalesced
    reduce_scatter_single_coalesced alltoall alltoall_base all_to_all_single
""".split()
# The watchdog judges a wait, and names its cause.
_FOR_EVER = datetime.timedelta(days=365)
# The group's store, since torch does not keep one alive that is written in Python.
_joined: list[Any] = []


def _through_the_host(name: str) -> Callable[..., Any]:
    def collective(self: "HostGroup", *args: Any, **kwargs: Any) -> Any:
        if name == "barrier":
            args, kwargs = (), {}  # its options name the device
        copies = tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu().contiguous(), args)
        if work := getattr(self.on_the_host, name)(*copies, **kwargs):
            work.wait()
        results = tree_leaves(args[:1])
        with torch.no_grad():
            for result, copy in zip(results, tree_leaves(copies[:1]), strict=True):
                result.copy_(copy)
        future = torch.futures.Future()
        future.set_result(results)
        return torch._C._distributed_c10d._create_work_from_future(future)

    return collective


class HostGroup(dist.ProcessGroup):
    """Runs collectives on CPU copies of the tensors, through gloo. Every call is over when it returns."""

    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(rank, size)
        self.on_the_host, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
        self.on_the_host._register_backend(torch.device("cpu"), kind, dist.ProcessGroupGloo(store, rank, size, timeout))
        self.on_the_host._set_default_backend(kind)

    def getBackendName(self) -> str:
        return "tpu_dist"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    vars().update({name: _through_the_host(name) for name in _METHODS})


class PodStore(dist.Store):
    """Keeps the process group's keys in host 0's `ExchangeServer`. The method names are torch's."""

    def __init__(self, pod: Pod) -> None:
        super().__init__()
        self._pod = pod

    def set(self, key: str, value: bytes | str) -> None:
        ask(self._pod, "on_host_0", "leave", key, value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return bytes(ask(self._pod, "collect", key, 0))

    def add(self, key: str, amount: int) -> int:
        return int(ask(self._pod, "on_host_0", "add", key, amount))

    def check(self, keys: list[str]) -> bool:
        return bool(ask(self._pod, "on_host_0", "has", keys))

    def wait(self, keys: list[str], *_: Any) -> None:
        for key in keys:
            self.get(key)

    def clone(self) -> "PodStore":
        return self


def wrap_in_both(name: str, wrapper: Callable[..., Any], required_for: Feature) -> None:
    """Wraps a function under both its names, since one from the notebook arrives by its defining module's name."""
    wrap(f"torch.distributed.distributed_c10d:{name}", wrapper, required_for)
    substitute(f"torch.distributed:{name}", lambda _: getattr(dist.distributed_c10d, name), required_for)


def install() -> None:
    wrap_in_both("init_process_group", _unless_joined, Feature.TRAINING)
    wrap_in_both("destroy_process_group", _unless_ours, Feature.TRAINING)


def join(core: Core, store: str, device: str) -> None:
    if os.environ[DEVICE] == "plugin":
        dist.Backend.register_backend("tpu_dist", HostGroup, devices=["tpu"])
    place = {"rank": core.rank, "world_size": core.world_size}
    backend = "tpu_dist" if device == "tpu" else "gloo"
    opened = PodStore(core.job.pod) if core.job.pod else dist.FileStore(store, core.world_size)
    dist.init_process_group(backend, store=opened, timeout=_FOR_EVER, **place)
    _joined.append(opened)


def _unless_joined(initialize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Skips `init_process_group`, with which code for torchrun begins, if the core has joined already."""
    if not _joined:
        initialize(*args, **kwargs)


def _unless_ours(destroy: Callable[..., None], group: Any = None) -> None:
    if not _joined or group not in (None, dist.group.WORLD):
        destroy(group)
