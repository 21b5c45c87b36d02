"""Averages and measures gradients, of which DDP, FSDP, ZeRO or SPMD may have done a part."""

from typing import Any

import torch
import torch_xla.core.xla_model as xm

from tpu_magic.backends.xla.collective_hooks import pins_layout
from tpu_magic.backends.xla.sharding import is_zero_optimizer
from tpu_magic.worker.hooks import outside_ddp
from tpu_magic.worker.seat import current
from tpu_magic.worker.shards import Shards


def _is_shard(parameter: Any) -> bool:
    return getattr(parameter, "_is_sharded", False)


def average_gradients(optimizer: Any, parameters: list[Any], *, for_clipping: bool) -> None:
    cores = current().world_size
    # ZeRO averages inside its step, which is too late for clipping. Equal gradients it leaves as they are.
    if cores == 1 or (is_zero_optimizer(optimizer) and not for_clipping):
        return
    if gradients := [p.grad for p in outside_ddp(parameters) if not _is_shard(p)]:
        xm.all_reduce(xm.REDUCE_SUM, gradients, scale=1 / cores, pin_layout=pins_layout())


def gradient_norm(parameters: list[Any]) -> Any:
    def square(some: list[Any]) -> Any:
        return torch.stack([parameter.grad.float().square().sum() for parameter in some]).sum()

    whole, shards = [p for p in parameters if not _is_shard(p)], list(filter(_is_shard, parameters))
    total = square(whole) if whole else 0
    if shards:
        groups = current().state(Shards).groups()
        total = total + xm.all_reduce(xm.REDUCE_SUM, square(shards), groups=groups, pin_layout=pins_layout())
    return torch.sqrt(total)
