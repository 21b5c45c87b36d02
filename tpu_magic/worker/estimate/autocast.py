"""Gives the meta device an autocast, which torch has not: matrix products and convolutions take bfloat16.

The CPU's switch stands for the device's, since activation checkpointing restores it for the second pass.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from tpu_magic.patching import Feature, wrap
from tpu_magic.worker.torch_patching.operators import override

# torch makes `linear`, `matmul` and the others from these.
_NARROW = ("mm", "addmm", "bmm", "baddbmm", "mv", "convolution", "scaled_dot_product_attention")
_WIDE = ("_log_softmax", "mse_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")


def install() -> None:
    wrap("torch.amp.autocast_mode:autocast.__init__", _as_the_cpus, Feature.GPU_CODE)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        wrap(f"torch:{name}", _ask_for_the_cpu, Feature.GPU_CODE)
    for names, dtype in ((_NARROW, torch.bfloat16), (_WIDE, torch.float32)):
        for name in names:
            override(name, functools.partial(_casting, dtype), "Meta")


def _ask_for_the_cpu(ask: Callable[..., Any], *device_type: str) -> Any:
    return ask("cpu") if device_type == ("meta",) else ask(*device_type)


def _as_the_cpus(
    initialize: Callable[..., None],
    context: Any,
    device_type: Any,
    dtype: Any = None,
    enabled: Any = True,
    *args: Any,
    **kwargs: Any,
) -> None:
    initialize(context, "cpu", torch.bfloat16, bool(enabled) and dtype != torch.float32, *args, **kwargs)


def _casting(dtype: Any, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_autocast_enabled("cpu"):
        return original(*args, **kwargs)

    def cast(value: Any) -> Any:
        is_float = isinstance(value, torch.Tensor) and value.dtype in (torch.float32, torch.float16, torch.bfloat16)
        return value.to(dtype) if is_float else value

    with torch._C.DisableTorchFunction():
        return original(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})
