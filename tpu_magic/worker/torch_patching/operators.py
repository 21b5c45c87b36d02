"""Puts a function in front of one of torch's operators, for tensors on the device.

It is registered with the dispatcher, above autograd. So it sees the call however the code has spelt it, tensors on the
host never reach it, and autograd differentiates whatever it computes in the operator's place.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Literal

import torch

from tpu_magic.patching import OPTIONAL, Patch, patches

_KEYS = torch._C.DispatchKey
_library = torch.library.Library("aten", "IMPL")
# By operator and device: its outermost function so far.
_kernels: dict[tuple[str, str], Callable[..., Any]] = {}


def override(name: str, wrapper: Callable[..., Any], device: Literal["XLA", "Meta"] = "XLA") -> None:
    """Turns calls of an operator such as `slice.Tensor` into `wrapper(original, *args, **kwargs)`.

    The dispatcher leaves out the last arguments where they have their defaults.
    """
    if (name, device) not in _kernels:
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.aten, packet, None), overload or "default", None)
        patches[f"aten::{name}", OPTIONAL] = Patch("torch", name, OPTIONAL, has_applied=operator is not None)
        if operator is None:
            return
        # An operator has a formula for its gradient, or else is made of other operators.
        has_formula = operator.has_kernel_for_dispatch_key(_KEYS.Autograd)
        key = _KEYS.Autograd if has_formula else _KEYS.CompositeImplicitAutograd
        _kernels[name, device] = functools.partial(operator._op_dk, key)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about replacing a kernel
            _library.impl(name, lambda *args, **kwargs: _kernels[name, device](*args, **kwargs), f"Autograd{device}")
    _kernels[name, device] = functools.partial(wrapper, _kernels[name, device])


def is_computing(tensor: Any) -> bool:
    """Says whether this is a real tensor in a forward pass, as opposed to a tracer's, or one in a backward pass."""
    return (
        type(tensor) is torch.Tensor
        and torch._C._current_graph_task_id() == -1
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )
