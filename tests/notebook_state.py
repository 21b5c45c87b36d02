"""Describes variables as plain data, the same way in a test and in its kernel."""

import numpy as np
import torch


def parts_of(value):
    """By the code that reaches each."""
    if isinstance(value, list | tuple):
        return {f"[{at}]": item for at, item in enumerate(value)}
    if isinstance(value, dict):
        return {f"[{key!r}]": item for key, item in value.items()}
    if isinstance(value, torch.nn.Module):
        return {".weight": value.weight, **{f".{key}": vars(value)[key] for key in "pq" if key in vars(value)}}
    if type(value).__name__ == "Box":
        return {f".{key}": item for key, item in sorted(vars(value).items())}
    return {}


def describe(value, seen, with_devices=True):
    """An object that is met again is only its number, so two descriptions agree on aliases too."""
    if isinstance(value, int | str):
        return value
    if not isinstance(value, tuple):
        if id(value) in seen:
            return [seen[id(value)]]
        seen[id(value)] = len(seen)
    if isinstance(value, np.ndarray | torch.Tensor):
        return [type(value).__name__, with_devices and str(getattr(value, "device", "cpu")), value.tolist()]
    if isinstance(value, set):
        return ["set", sorted(value)]
    return [type(value).__name__, [(way, describe(part, seen, with_devices)) for way, part in parts_of(value).items()]]


def state_of(namespace, names, with_devices=True):
    return describe({name: namespace[name] for name in names if name in namespace}, {}, with_devices)
