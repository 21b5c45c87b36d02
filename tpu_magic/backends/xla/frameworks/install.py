"""Installs the patches with which frameworks and old notebooks run unchanged. It imports no framework."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
import wrapt

from tpu_magic.backends.xla.frameworks import accelerate, hugging_face, lightning, pytorch
from tpu_magic.patching import OPTIONAL, Adapters, Feature, wrap
from tpu_magic.worker.core import current, local_cores
from tpu_magic.worker.results import Shards

_FSDP = "torch_xla.distributed.fsdp.xla_fully_sharded_data_parallel:XlaFullyShardedDataParallel"


def install() -> None:
    _restore_removed(xm, "xrt_world_size", "xr.world_size()", xr.world_size)
    _restore_removed(xm, "get_ordinal", "xr.global_ordinal()", xr.global_ordinal)
    _restore_removed(xr, "using_pjrt", "True", lambda: True)
    # Lightning's device count. The real one knows no virtual cores, and asks the metadata server.
    wrap("torch_xla._internal.tpu:num_available_devices", _cores_of_the_run, Feature.TRAINING)
    # The real one counts the whole bus, of which a container may have been given a part.
    wrap("torch_xla._internal.tpu:num_available_chips", _chips_of_the_run, Feature.TRAINING)
    adapters: Adapters = {
        # Each core's prefetching thread would import jax, only to name a scope, perhaps while the core forks.
        "torch_xla.debug.profiler:maybe_get_jax": (_only_for_torchax, OPTIONAL),
        # That import makes jax torch's accelerator, and a DataLoader's pin_memory then raises.
        "torch_xla.distributed.spmd.xla_sharding:maybe_get_torchax": (_only_for_torchax, OPTIONAL),
        f"{_FSDP}.__init__": (_noted, Feature.SHARDING),
        **accelerate.ADAPTERS,
        **hugging_face.ADAPTERS,
        **lightning.ADAPTERS,
    }
    pytorch.install()
    for target, (adapter, required_for) in adapters.items():
        wrap(target, functools.partial(_in_a_run, adapter), required_for)


def _in_a_run(adapter: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return adapter(original, *args, **kwargs) if local_cores() else original(*args, **kwargs)


def _cores_of_the_run(_: Callable[[], int]) -> int:
    return current().job.layout.host_cores if local_cores() else 0


def _chips_of_the_run(count: Callable[[], int]) -> int:
    layout = current().job.layout if local_cores() else None
    return layout.processes if layout and layout.is_part_of_a_host else count()


def _restore_removed(module: Any, name: str, replacement: str, call: Callable[[], Any]) -> None:
    told: list[bool] = []

    def restored(*_: Any, **__: Any) -> Any:
        if not told:
            told.append(True)
            current().notify(f"torch_xla has removed `{name}()`. It works in this run; write `{replacement}` instead.")
        return call()

    if not hasattr(module, name):
        wrapt.apply_patch(module, name, restored)


def _only_for_torchax(get_module: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return get_module(*args, **kwargs) if "torchax" in sys.modules else None


def _noted(initialize: Callable[..., None], wrapper: Any, module: Any, *args: Any, **kwargs: Any) -> None:
    # A weight that was ever written in place on the device, as by a broadcast, replays that write into its views.
    # FSDP swaps its values behind that history's back, and the gradients would be wrong. A copy has no history.
    for parameter in module.parameters():
        if parameter.is_xla and not hasattr(parameter, "_is_sharded"):
            parameter.data = parameter.detach().clone()
    initialize(wrapper, module, *args, **kwargs)
    current().lasting_state(Shards).note(wrapper)
