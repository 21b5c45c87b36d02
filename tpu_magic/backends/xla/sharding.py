"""Handles torch_xla's ways of sharding (FSDP, ZeRO and SPMD) for checkpoints, loaders and gradients.

Gradients are averaged and measured here, since DDP or one of these may have done a part of that work.
"""

import math
from typing import Any

import numpy
import torch
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.utils._pytree import tree_leaves

from tpu_magic.backends.xla.hooks.collectives import pins_layout
from tpu_magic.backends.xla.native import native
from tpu_magic.transfer.models import is_optimizer, parameters_of
from tpu_magic.worker.core import current
from tpu_magic.worker.reporting.step_hooks import outside_ddp
from tpu_magic.worker.results import Shards

_INNER = "_orig_module."


def _is_split_over_devices(tensor: Any) -> bool:
    return bool(tensor.is_xla and native._get_xla_sharding_spec(tensor) not in ("", "{replicated}"))


def is_zero_optimizer(value: Any) -> bool:
    return type(value).__name__ == "ZeroRedundancyOptimizer"


def is_sharded(value: Any) -> bool:
    if current().job.mode == "single":
        return False
    if xr.is_spmd():  # a host of a pod has only some of the shards, so there all hosts gather the whole
        return not current().job.pod and any(map(_is_split_over_devices, parameters_of(value)))
    return is_zero_optimizer(value) or any(
        getattr(parameter, "_is_sharded", False) for parameter in parameters_of(value)
    )


def planner() -> Any:
    """Returns SPMD's save planner, or None. It writes shard by shard, so the host never holds a whole tensor."""
    if not xr.is_spmd():
        return None
    from torch_xla.experimental.distributed_checkpoint import SPMDSavePlanner

    return SPMDSavePlanner()


def shard_like_its_parameters(value: Any) -> None:
    """Shards an optimizer's loaded state, which would otherwise lie whole on every device."""
    if not (is_optimizer(value) and xr.is_spmd()):
        return
    for parameter in filter(_is_split_over_devices, parameters_of(value)):
        for item in value.state.get(parameter, {}).values():
            if isinstance(item, torch.Tensor) and item.is_xla and item.shape == parameter.shape:
                native._xla_mark_sharding(item, native._get_xla_op_sharding(parameter))


def _shard_output(output: Any, mesh: Any) -> None:
    import torch_xla.distributed.spmd as xs

    tensors = (leaf for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor) and leaf.dim() > 1)
    if (first := next(tensors, None)) is not None:
        xs.mark_sharding(first, mesh, ("fsdp", *[None] * (first.dim() - 1)))


def mend_trainers_wrappers(model: Any) -> None:
    """Gives the Trainer's FSDP wrappers the plain model's keys, and lets them take more than a causal LM's output."""

    def rename(state: dict[str, Any], old: str, new: str) -> None:
        for key in [key for key in state if key.startswith(old)]:
            state[new + key.removeprefix(old).removeprefix(_INNER)] = state.pop(key)

    for layer in model.modules():
        if type(layer).__name__ == "SpmdFullyShardedDataParallel":
            layer._shard_output = _shard_output
            layer._register_state_dict_hook(lambda _, state, prefix, __: rename(state, prefix + _INNER, prefix))
            layer._register_load_state_dict_pre_hook(lambda state, prefix, *_: rename(state, prefix, prefix + _INNER))


def _devices_by_part(mesh: Any) -> Any:
    """Returns a row for each part of a batch, with the devices that get it."""
    if mesh is None:
        return numpy.arange(xr.global_runtime_device_count())[:, None]
    axes = [at for at, name in enumerate(mesh.axis_names or ()) if name in ("dcn", "data", "fsdp")] or [0]
    devices = numpy.moveaxis(mesh.get_logical_mesh(), axes, range(len(axes)))
    return devices.reshape(math.prod(devices.shape[: len(axes)]), -1)


class BatchSharding:
    """Stands in for a ShardingSpec, which fits tensors of one rank only: it splits the first dimension of any."""

    minibatch = False

    def xla_spec(self, tensor: Any) -> Any:
        import torch_xla.distributed.spmd as xs

        devices = _devices_by_part(xs.get_global_mesh())
        if not tensor.dim() or len(devices) == 1:
            return None
        parts, rows = numpy.arange(len(devices)).reshape(-1, *[1] * (tensor.dim() - 1)).tolist(), devices.tolist()
        return native.XlaShardingSpec(tensor, rows, parts, rows, int(xs.ShardingType.PARTIAL), self.minibatch)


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
        groups = current().lasting_state(Shards).groups()
        total = total + xm.all_reduce(xm.REDUCE_SUM, square(shards), groups=groups, pin_layout=pins_layout())
    return torch.sqrt(total)
