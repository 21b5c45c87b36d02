"""Mends the parts of torch that go wrong on XLA: activation checkpointing, attention under autocast, and norms."""

import contextlib
import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch_xla.core.xla_model as xm
import wrapt
from torch.utils._pytree import tree_leaves

from tpu_magic.backends.xla.native import pending_among
from tpu_magic.patching import OPTIONAL, Feature, wrap
from tpu_magic.worker.cuda.builtin_patches import wrap_builtin


def install() -> None:
    if not hasattr(torch, "xla"):
        wrapt.apply_patch(torch, "xla", _device_module())
    wrap("torch.utils.checkpoint:checkpoint", _checkpoint, OPTIONAL)
    wrap("torch.nn.functional:scaled_dot_product_attention", _attend, OPTIONAL)
    wrap_builtin("batch_norm", functools.partial(_normalize, lambda x: x.numel() // x.shape[1]), Feature.TRAINING)
    wrap_builtin("instance_norm", functools.partial(_normalize, lambda x: x.shape[2:].numel()), Feature.TRAINING)


def _device_module() -> ModuleType:
    """Builds the `torch.xla` that torch.utils.checkpoint needs to repeat the first forward pass's dropout."""
    module = ModuleType("torch.xla")
    vars(module).update(
        _initialized=True,
        device=lambda _: contextlib.nullcontext(),  # a thread has one device
        device_count=lambda: 1,
        get_rng_state=lambda device=None: xm.get_rng_state(),
        set_rng_state=lambda state, device=None: xm.set_rng_state(state),
    )
    return module


def _checkpoint(checkpoint: Callable[..., Any], function: Any, *args: Any, **kwargs: Any) -> Any:
    """Adds a barrier. Without it, XLA sees that the second pass repeats the first, and keeps the activations."""
    output = checkpoint(function, *args, **kwargs)
    if torch.compiler.is_compiling():
        return output
    inputs = pending_among(tree_leaves((args, kwargs)))

    def hold_back(gradient: Any) -> None:
        if inputs:
            xm.optimization_barrier_([gradient, *inputs])
            inputs.clear()  # or they would outlive the backward pass, as outputs of the graph

    for tensor in tree_leaves(output) if inputs else ():
        if getattr(tensor, "is_xla", False) and tensor.grad_fn is not None:
            tensor.register_hook(hold_back)
    return output


def _attend(attend: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_autocast_enabled("xla"):
        return attend(*args, **kwargs)

    def cast(value: Any) -> Any:
        is_float = getattr(value, "is_xla", False) and value.is_floating_point()
        return value.to(torch.get_autocast_dtype("xla")) if is_float else value

    return attend(*map(cast, args), **{name: cast(value) for name, value in kwargs.items()})


def _normalize(count_of: Callable[[Any], int], normalize: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Corrects `running_var`, which XLA updates with the biased variance, and PyTorch with the unbiased one."""
    if (
        kwargs
        or len(args) < 6
        or not (args[5] and getattr(args[4], "is_xla", False))
        or (count := count_of(args[0])) < 2
    ):
        return normalize(*args, **kwargs)
    variance, correction = args[4], count / (count - 1)
    # The update is linear, so scaling the old value down and the new one up corrects just the batch's share.
    scaled = variance / correction
    output = normalize(*args[:4], scaled, *args[5:])
    variance.data.copy_(scaled * correction)
    return output
