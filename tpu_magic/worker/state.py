"""Turns models, optimizers and plain data into what `torch.load(weights_only=True)` accepts, and back."""

from __future__ import annotations

from collections import Counter, OrderedDict
from typing import Any

import numpy
import torch

from tpu_magic.transfer.models import unwrapped

_ARRAY = "__numpy_array__"
_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.Size)
_SHARDED = ("XlaFullyShardedDataParallel", "ZeroRedundancyOptimizer")


class Misfit(Exception):
    pass


def check_stateful(name: str, value: Any) -> None:
    if type(value).__name__ in _SHARDED:
        raise TypeError(
            f"`{name}` is sharded over the cores, and a checkpoint holds only core 0's. Use xm.save for it."
        )
    if not hasattr(value, "load_state_dict") and not isinstance(value, list | dict | torch.Tensor):
        raise TypeError(
            f"`{name}` is a {type(value).__name__}, which cannot be restored in place. Pass something with "
            "state_dict() and load_state_dict(), a tensor, a list or a dict; put numbers into a dict."
        )


def state_of(name: str, value: Any) -> Any:
    return storable(unwrapped(value).state_dict() if hasattr(value, "state_dict") else value, name)


def storable(value: Any, where: str) -> Any:
    if type(value) in _SCALARS:
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, numpy.generic):
        return value.item()
    if isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
        return {_ARRAY: torch.from_numpy(value.copy())}
    if isinstance(value, dict):
        kind = type(value) if type(value) in (Counter, OrderedDict) else dict
        stored: Any = kind({storable(k, where): storable(v, f"{where}[{k!r}]") for k, v in value.items()})
        if kind is OrderedDict and hasattr(value, "_metadata"):  # the versions of a model's layers
            stored._metadata = storable(value._metadata, where)
        return stored
    if isinstance(value, list | tuple):
        items = [storable(item, f"{where}[{index}]") for index, item in enumerate(value)]
        return items if isinstance(value, list) else tuple(items)
    raise TypeError(f"{where} is a {type(value).__name__}. A checkpoint holds only tensors and plain data.")


def revived(value: Any) -> Any:
    if isinstance(value, dict):
        if _ARRAY in value:
            return value[_ARRAY].numpy().copy()
        for key, item in value.items():
            value[key] = revived(item)
    elif type(value) in (list, tuple):
        return type(value)(map(revived, value))
    return value


def check_fit(name: str, value: Any, saved: Any) -> None:
    """Before anything is changed: load_state_dict would stop halfway, or notice only at the next step."""
    value = unwrapped(value)
    if isinstance(value, torch.nn.Module):
        _compare(name, value.state_dict(), saved)
    elif isinstance(value, torch.Tensor):
        _compare(name, {"": value}, {"": saved})
    elif isinstance(value, torch.optim.Optimizer):
        groups = saved.get("param_groups", []) if isinstance(saved, dict) else []
        if [len(group["params"]) for group in groups] != [len(group["params"]) for group in value.param_groups]:
            raise Misfit(f"`{name}` has other parameter groups than the saved one")
    elif not isinstance(saved, list if isinstance(value, list) else dict):
        raise Misfit(f"`{name}` is a {type(value).__name__}, and a {type(saved).__name__} was saved")


def _compare(name: str, own: dict[str, Any], saved: Any) -> None:
    if different := sorted(map(str, own.keys() ^ (saved.keys() if isinstance(saved, dict) else set()))):
        raise Misfit(f"only one of `{name}` and the saved one has {', '.join(different[:3])}")
    for key, tensor in own.items():
        shape, saved_shape = (list(getattr(item, "shape", [])) for item in (tensor, saved[key]))
        if shape != saved_shape:
            raise Misfit(f"{f'{name}.{key}'.rstrip('.')} has shape {shape}, and {saved_shape} was saved")


def restore(value: Any, saved: Any) -> None:
    if hasattr(value, "load_state_dict"):
        unwrapped(value).load_state_dict(saved)
    elif isinstance(value, torch.Tensor):
        with torch.no_grad():
            value.copy_(saved)
    elif isinstance(value, list):
        value[:] = saved
    else:
        value.clear()
        value.update(saved)
