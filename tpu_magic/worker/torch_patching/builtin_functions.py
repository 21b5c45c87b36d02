"""Wraps functions that torch has written in C++, without hiding them from its own tools."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.jit._builtins import _find_builtin, _register_builtin
from torch.utils._device import _device_constructors

from tpu_magic.patching import Feature, wrap


def wrap_builtin(name: str, wrapper: Callable[..., Any], required_for: Feature | None) -> None:
    """Wraps the function that has this name below the module `torch`, such as `ones` or `nn.functional.linear`."""
    _device_constructors()  # `with torch.device(...)` knows the functions that this has seen first
    find = operator.attrgetter(name)
    builtin = hasattr(torch, name.partition(".")[0]) and _find_builtin(find(torch))
    wrap(f"torch:{name}", wrapper, required_for)
    if builtin:  # TorchScript knows them by identity
        _register_builtin(find(torch), builtin)
