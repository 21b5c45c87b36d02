"""Moves models and tensors between the host and the device, and keeps their identity, as a GPU does."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
from typing import Any

import torch

from tpu_magic.worker.core import current

SEQUENCE_LAYERS = (torch.nn.RNNBase, torch.nn.MultiheadAttention)


def move_tensor_in_place(tensor: Any, target: Any) -> None:
    """Moves a tensor so that whatever holds it, such as an optimizer, then holds the moved one."""
    gradient, hooks = tensor.grad, (tensor._backward_hooks, tensor._post_accumulate_grad_hooks)
    moved = torch.nn.Parameter(tensor.detach().to(target), tensor.requires_grad)
    # torch.utils.swap_tensors refuses a weight that an RNN or an earlier loss still refers to.
    torch._C._swap_tensor_impl(tensor, moved)
    if gradient is not None:
        tensor.grad = gradient.to(target)
    if hooks[0]:
        tensor._backward_hooks = hooks[0]
    if hooks[1]:
        tensor._post_accumulate_grad_hooks = hooks[1]


def swap_parameters(model: Any, target: Any) -> None:
    """Moves a model's parameters in place.

    Module.to makes new parameters, which unties tied weights and leaves an optimizer with the old ones.
    """
    for parameter in model.parameters():
        if parameter.device.type != target.type and type(parameter) is torch.nn.Parameter and not parameter.is_meta:
            move_tensor_in_place(parameter, target)
    current().runtime.moved(model.parameters())


def move_in_place(model: Any, target: Any) -> None:
    if not isinstance(model, torch.nn.Module):
        hint = "; call the class to build one" if isinstance(model, type) else ""
        raise TypeError(f"tpu.replicate takes a torch.nn.Module, not a {type(model).__name__}{hint}.")
    swap_parameters(model, target)
    model.to(target)


def map_batch(value: Any, change: Callable[[Any], Any]) -> Any:
    """Returns a batch of the same form, with `change` applied to each part that has a `to` method."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list | tuple):
        items = [map_batch(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        changed: Any = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_batch(item, change)
        return changed
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(changed, field.name, map_batch(getattr(value, field.name), change))
        return changed
    return change(value) if callable(getattr(value, "to", None)) and not isinstance(value, type) else value


def tensors_in(batch: Any) -> list[Any]:
    if isinstance(batch, torch.Tensor):
        return [batch]
    parts = batch.values() if isinstance(batch, MutableMapping) else batch if isinstance(batch, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def batch_axis(model: Any, first_input: Any, batch_size: int) -> int:
    """Returns 1 if the model has a time-first layer and its input does not begin with the loader's rows, or else 0."""
    is_time_first = any(isinstance(layer, SEQUENCE_LAYERS) and not layer.batch_first for layer in model.modules())
    return int(is_time_first and len(first_input) != batch_size)
