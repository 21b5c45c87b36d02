"""What a checkpoint must know of torch_xla's ways of sharding: FSDP, ZeRO and SPMD."""

from typing import Any

import torch
import torch_xla.runtime as xr

from tpu_magic.backends.xla.native import native
from tpu_magic.transfer.models import is_optimizer, parameters_of


def _is_split_over_devices(tensor: Any) -> bool:
    return bool(tensor.is_xla and native._get_xla_sharding_spec(tensor) not in ("", "{replicated}"))


def is_sharded(value: Any) -> bool:
    if xr.is_spmd():
        return any(map(_is_split_over_devices, parameters_of(value)))
    is_zero = type(value).__name__ == "ZeroRedundancyOptimizer"
    return is_zero or any(getattr(parameter, "_is_sharded", False) for parameter in parameters_of(value))


def planner() -> Any:
    """Under SPMD it writes each device's shard by itself, so the host never holds a whole tensor."""
    if not xr.is_spmd():
        return None
    from torch_xla.experimental.distributed_checkpoint import SPMDSavePlanner

    return SPMDSavePlanner()


def shard_like_its_parameters(value: Any) -> None:
    """An optimizer's loaded state would otherwise lie whole on every device."""
    if not (is_optimizer(value) and xr.is_spmd()):
        return
    for parameter in filter(_is_split_over_devices, parameters_of(value)):
        for item in value.state.get(parameter, {}).values():
            if isinstance(item, torch.Tensor) and item.is_xla and item.shape == parameter.shape:
                native._xla_mark_sharding(item, native._get_xla_op_sharding(parameter))
