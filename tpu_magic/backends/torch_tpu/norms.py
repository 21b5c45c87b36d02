"""Corrects a batch norm's `running_var`: TorchTPU uses the biased variance, and PyTorch the unbiased one."""

from collections.abc import Callable
from typing import Any

import torch

from tpu_magic.patching import Feature
from tpu_magic.worker.torch_patching.builtin_functions import wrap_builtin


def install() -> None:
    wrap_builtin("batch_norm", _batch_norm, Feature.TRAINING)


def _batch_norm(normalize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Updates `running_var` from its own variance, so that the result stays right if TorchTPU is corrected."""
    if kwargs or len(args) < 7 or not args[5] or args[4] is None or args[4].device.type != "tpu":
        return normalize(*args, **kwargs)
    x, running, momentum = args[0], args[4], args[6]
    output = normalize(*args[:4], running.clone(), *args[5:])
    with torch.no_grad():
        running.data.mul_(1 - momentum).add_(x.to(running.dtype).var([0, *range(2, x.dim())]) * momentum)
    return output
