"""Saves tensors as the CPU's, so that the files load anywhere, and loads to the TPU what was meant for a GPU."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tpu_magic.patching import OPTIONAL, Feature, substitute, wrap
from tpu_magic.worker.core import current, local_cores
from tpu_magic.worker.cuda.devices import is_gpu, mapped
from tpu_magic.worker.reporting.adaptations import note
from tpu_magic.worker.training.placement import map_batch

_SAVED = "saved tensors load on a CPU"


def install() -> None:
    wrap("torch:Tensor._reduce_ex_internal", _reduce, Feature.GPU_CODE)
    for module in ("torch", "torch.serialization"):
        wrap(f"{module}:load", _load, OPTIONAL)
    for name in ("save", "save_file"):
        wrap(f"safetensors.torch:{name}", _save_tensors, OPTIONAL)
    for name in ("save_model", "load_model"):
        wrap(f"safetensors.torch:{name}", _with_state_on_the_host, OPTIONAL)
    wrap("safetensors.torch:load_file", _load_file, OPTIONAL)
    wrap("transformers.modeling_utils:PreTrainedModel.save_pretrained", _with_state_on_the_host, OPTIONAL)
    substitute("transformers.modeling_utils:PreTrainedModel.from_pretrained", _following_device_map, OPTIONAL)
    wrap("peft.peft_model:id_tensor_storage", _identify, OPTIONAL)


def _is_on_the_tpu(value: Any) -> bool:
    return bool(local_cores()) and current().runtime.is_on_device(value) and not value.is_cpu


def _on_the_host(tensor: Any) -> Any:
    if not _is_on_the_tpu(tensor):
        return tensor
    note(_SAVED)
    return tensor.detach().cpu()


def _reduce(reduce: Callable[..., Any], tensor: Any, protocol: int) -> Any:
    if _is_on_the_tpu(tensor) and type(tensor) is torch.Tensor:
        tensor = _on_the_host(tensor).requires_grad_(tensor.requires_grad)
    return reduce(tensor, protocol)


def _means_the_tpu(device: Any) -> bool:
    if not local_cores() or not isinstance(device, str | torch.device | int):
        return False
    return is_gpu(device) or str(device).partition(":")[0] == current().runtime.device_type != "cpu"


def _to_the_tpu(loaded: Any, device: Any) -> Any:
    target = mapped(device)

    def move(part: Any) -> Any:
        if isinstance(part, torch.Tensor) and part.requires_grad:
            moved = part.detach().to(target)
            return torch.nn.Parameter(moved) if isinstance(part, torch.nn.Parameter) else moved.requires_grad_()
        return part.to(target) if isinstance(part, torch.Tensor | torch.nn.Module) else part

    return map_batch(loaded, move)


def _load(load: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    if _means_the_tpu(map_location):
        return _to_the_tpu(load(f, "cpu", *args, **kwargs), map_location)
    # A file from a GPU names that device. Its tensors stay on the host, and `load_state_dict` copies them.
    is_unsaid = map_location is None or (isinstance(map_location, dict) and any(map(is_gpu, map_location.values())))
    return load(f, _unless_from_a_gpu if is_unsaid else map_location, *args, **kwargs)


def _unless_from_a_gpu(storage: Any, location: str) -> Any:
    return storage if is_gpu(location) else None


def _load_file(load: Callable[..., Any], filename: Any, device: Any = "cpu", **kwargs: Any) -> Any:
    if _means_the_tpu(device):
        return _to_the_tpu(load(filename, **kwargs), device)
    return load(filename, device, **kwargs)


def _save_tensors(save: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return save({name: _on_the_host(tensor) for name, tensor in tensors.items()}, *args, **kwargs)


def _identify(identify: Callable[[Any], Any], tensor: Any) -> Any:
    return (tensor.device, id(tensor), tensor.nbytes) if _is_on_the_tpu(tensor) else identify(tensor)


@contextlib.contextmanager
def _state_on_the_host(model: Any) -> Iterator[None]:
    """Makes the model's state dict hold CPU copies.

    The libraries that save it find tied weights by their storage, which a tensor on the TPU does not have.
    """

    def replace(_: Any, state: dict[str, Any], *__: Any) -> None:
        weights = {
            **dict(model.named_buffers(remove_duplicate=False)),
            **dict(model.named_parameters(remove_duplicate=False)),
        }
        copies: dict[int, Any] = {}
        for name, tensor in list(state.items()):
            if (key := id(weights.get(name, tensor))) not in copies:
                copies[key] = _on_the_host(tensor), tensor
            state[name] = copies[key][0]

    with model._register_state_dict_hook(replace):
        yield


def _with_state_on_the_host(call: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("state_dict"):
        kwargs["state_dict"] = {name: _on_the_host(tensor) for name, tensor in kwargs["state_dict"].items()}
    with _state_on_the_host(model):
        return call(model, *args, **kwargs)


def _following_device_map(original: Any) -> Any:
    """Makes `from_pretrained` load to the TPU for a `device_map` of GPUs.

    accelerate would look for real ones, and leave the model on the CPU.
    """

    @functools.wraps(original.__func__)
    def from_pretrained(kind: Any, *args: Any, **kwargs: Any) -> Any:
        given = kwargs.get("device_map")
        places = list(given.values()) if isinstance(given, dict) else [given]
        is_left_to_us = (
            given in ("auto", "balanced", "sequential") and bool(local_cores()) and current().job.mode == "single"
        )
        if not (is_left_to_us or (local_cores() and places and all(map(is_gpu, places)))):
            return original.__func__(kind, *args, **kwargs)
        return original.__func__(kind, *args, **{**kwargs, "device_map": None}).to("cuda")

    return classmethod(from_pretrained)
