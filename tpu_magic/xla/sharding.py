"""What a checkpoint must know of torch_xla's ways of sharding: FSDP, ZeRO and SPMD."""

from __future__ import annotations

from typing import Any

import torch
import torch_xla.runtime as xr

from tpu_magic.transfer.models import is_model, is_optimizer
from tpu_magic.xla.runtime import native


def _parameters(value: Any) -> list[Any]:
    if is_optimizer(value):
        return [parameter for group in value.param_groups for parameter in group["params"]]
    return list(value.parameters()) if is_model(value) else []


def _is_split_over_devices(tensor: Any) -> bool:
    return bool(tensor.is_xla and native._get_xla_sharding_spec(tensor) not in ("", "{replicated}"))


def is_sharded(value: Any) -> bool:
    if xr.is_spmd():
        return any(map(_is_split_over_devices, _parameters(value)))
    is_zero = type(value).__name__ == "ZeroRedundancyOptimizer"
    return is_zero or any(getattr(parameter, "_is_sharded", False) for parameter in _parameters(value))


def has_finite_parameters(model: Any) -> bool:
    return all(bool(parameter.detach().cpu().isfinite().all()) for parameter in model.parameters())


def planner() -> Any:
    """Under SPMD it writes each device's shard by itself, so the host never holds a whole tensor."""
    if not xr.is_spmd():
        return None
    from torch_xla.experimental.distributed_checkpoint import SPMDSavePlanner

    return SPMDSavePlanner()


def shard_like_its_parameters(value: Any) -> None:
    """An optimizer's loaded state would otherwise lie whole on every device."""
    for parameter in filter(_is_split_over_devices, _parameters(value)) if is_optimizer(value) and xr.is_spmd() else ():
        for item in value.state.get(parameter, {}).values():
            if isinstance(item, torch.Tensor) and item.is_xla and item.shape == parameter.shape:
                native._xla_mark_sharding(item, native._get_xla_op_sharding(parameter))
