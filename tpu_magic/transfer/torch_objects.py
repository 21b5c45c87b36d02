"""Pickles the objects of torch that refuse to be pickled. Import it only in a process that has imported torch."""

import io
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader


def reduce_stubborn(value: Any) -> tuple[Any, ...] | None:
    if isinstance(value, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        return _load_script, (value.save_to_buffer(),)
    if isinstance(value, torch.nn.Module) and type(value).__module__ == parametrize.__name__:
        if parametrize.is_parametrized(value):
            plain = parametrize.type_before_parametrizations(value)
            return _blank_parametrized, (plain, list(value.parametrizations)), plain.__getstate__(value)
    if isinstance(value, DataLoader) and getattr(value, "_iterator", None) is not None:  # persistent workers
        return object.__new__, (type(value),), {**vars(value), "_iterator": None}
    return None


def _load_script(archive: bytes) -> Any:
    return torch.jit.load(io.BytesIO(archive), map_location="cpu")


def _blank_parametrized(plain: type, names: list[str]) -> Any:
    """Returns a blank module under weight_norm or the like, which has its own class with a property per tensor."""
    module: Any = object.__new__(plain)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
    return module
