"""Splits weights, gradients and optimizer state over the chips, for `--shard`.

A tensor that has just moved is still on the host, until a graph needs it. So it is marked at once, and each chip is
sent only its part. XLA gathers a weight where a layer uses it, and splits its gradient again.
"""

import functools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch_xla.distributed.spmd as xs
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tpu_magic.backends.xla.native import native
from tpu_magic.backends.xla.single.reading import is_split
from tpu_magic.patching import Feature, wrap
from tpu_magic.tpus import needs_sharding, shard_counts, state_to_expect
from tpu_magic.transfer.models import parameters_of
from tpu_magic.units import size
from tpu_magic.worker.core import Core, current
from tpu_magic.worker.reporting.adaptations import note


def install() -> None:
    register_module_parameter_registration_hook(lambda _, __, weight: _sharder().add([weight]))
    register_optimizer_step_pre_hook(lambda optimizer, *_: _sharder().before_step(optimizer))
    register_optimizer_step_post_hook(lambda optimizer, *_: _sharder().split_state(optimizer))
    wrap("torch.optim.optimizer:Optimizer.load_state_dict", _load_optimizer, Feature.SHARDING)
    wrap("torch:nn.Module.load_state_dict", _load_model, Feature.SHARDING)


def _sharder() -> "WeightSharder":
    return current().lasting_state(WeightSharder)


def _load_optimizer(load: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    load(optimizer, *args, **kwargs)
    _sharder().split_state(optimizer)


def _load_model(load: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    result = load(model, *args, **kwargs)
    _sharder().add(model.parameters())
    return result


@functools.cache
def _sharding(shape: tuple[int, ...], chips: int) -> Any:
    """Returns the sharding of a weight, or None if no axis divides."""
    counts = shard_counts(shape, chips)
    if (parts := math.prod(counts)) == 1:
        return None
    axes = [at for at, count in enumerate(counts) if count > 1]
    mesh = xs.Mesh(list(range(chips)), (*(counts[at] for at in axes), *[chips // parts] * (parts < chips)))
    return mesh.get_op_sharding(tuple(axes.index(at) if at in axes else None for at in range(len(shape))))


class WeightSharder:
    """Knows the weights on the device, and splits them once `--shard` asks for that."""

    def __init__(self, core: Core) -> None:
        self._job = core.job
        self.is_on = core.job.shard == "on" and core.job.layout.cores > 1
        # By id, since tensors compare by value.
        self._weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # At least what the weights will need: those that are gone are taken off only when it matters.
        self._expected = 0
        self._met: weakref.WeakSet[Any] = weakref.WeakSet()

    def add(self, weights: Iterable[Any]) -> None:
        if self._job.shard == "off" or self._job.layout.cores == 1:
            return
        weights = [own for own in weights if type(own) is torch.nn.Parameter and own.is_xla]
        new = {id(own): own for own in weights if id(own) not in self._weights}
        self._weights.update(new)
        if not self.is_on and self._grows_too_large(new.values()):
            self.is_on, weights = True, [own for own in self._weights.values() if own.is_xla]
            current().notify(
                f"With gradients and an optimizer's state, the weights could take {size(self._expected)}, which is "
                "over half of a chip's memory. So they are sharded; `--shard off` keeps them whole."
            )
        for weight in weights if self.is_on else ():
            self._split(weight)
            self._split(weight.grad)

    def _grows_too_large(self, new: Iterable[Any]) -> bool:
        self._expected += _expected_state(new)
        if needs_sharding(self._expected, self._job.layout.chip):
            self._expected = _expected_state(self._weights.values())
        return needs_sharding(self._expected, self._job.layout.chip)

    def _split(self, tensor: Any) -> None:
        if isinstance(tensor, torch.Tensor) and tensor.is_xla and not is_split(tensor):
            if sharding := _sharding(tuple(tensor.shape), self._job.layout.cores):
                native._xla_mark_sharding(tensor, sharding)
                note(f"the weights, gradients and optimizer state are sharded over {self._job.layout.cores} chips")

    def after_backward(self) -> None:
        for weight in list(self._weights.values()) if self.is_on else ():
            self._split(weight.grad)

    def before_step(self, optimizer: Any) -> None:
        if optimizer not in self._met:
            self._met.add(optimizer)
            self.add(parameters_of(optimizer))
            self.split_state(optimizer)

    def split_state(self, optimizer: Any) -> None:
        for weight, state in list(optimizer.state.items()) if self.is_on else ():
            for value in state.values() if isinstance(state, dict) else ():
                if getattr(value, "shape", None) == getattr(weight, "shape", ()):
                    self._split(value)


def _expected_state(weights: Iterable[Any]) -> int:
    return sum(state_to_expect(own.nbytes, is_trained=own.requires_grad) for own in weights if own.is_xla)
