"""Starts mode single, and follows the calls that show where a batch begins and a step ends."""

import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from tpu_magic.backends.xla.single import attention, norms, weights
from tpu_magic.backends.xla.single.splitting import BatchSplitter
from tpu_magic.backends.xla.single.weights import WeightSharder
from tpu_magic.backends.xla.speed.graphs import Graphs
from tpu_magic.patching import OPTIONAL, Feature, substitute, wrap
from tpu_magic.worker.core import Core, current
from tpu_magic.worker.training import prefetch
from tpu_magic.worker.training.placement import SEQUENCE_LAYERS, move_in_place, tensors_in

# Without it, every chip draws the random bits of the whole batch for dropout, and keeps its own rows of them.
_SPLIT_RANDOM_BITS = "--xla_tpu_spmd_rng_bit_generator_unsafe"


class _Calls(threading.local):
    """Counts how many models the thread is inside."""

    depth = 0


_calls = _Calls()


def libtpu_flags(inherited: str) -> str:
    return inherited if _SPLIT_RANDOM_BITS in inherited else f"{inherited} {_SPLIT_RANDOM_BITS}=true".strip()


def install(core: Core) -> None:
    """Installs the mode's hooks in the job process alone, so that no other mode pays for them."""
    if not core.job.layout.virtual and core.job.layout.cores > 1:
        os.environ["LIBTPU_INIT_ARGS"] = libtpu_flags(os.environ.get("LIBTPU_INIT_ARGS", ""))
    wrap("torch:nn.Module.__call__", _call, Feature.GPU_CODE)
    wrap("torch:nn.Module._apply", _apply, OPTIONAL)
    wrap("torch.autograd:backward", _backward, Feature.GPU_CODE)
    prefetch.install()
    if core.job.layout.cores > 1:
        attention.install()
        norms.install()
        weights.install()
    # torch_xla puts a GRU of its own here, which needs jax under SPMD, and which no CPU can run.
    substitute("torch.nn:GRU", lambda _: torch.nn.modules.rnn.GRU, OPTIONAL)
    substitute("torch_xla.experimental.gru:GRU.forward", lambda _: torch.nn.modules.rnn.GRU.forward, OPTIONAL)
    torch.compiler.set_stance("force_eager")  # also for a model that an earlier cell has compiled


def _is_the_cells_thread(core: Core) -> bool:
    return core.is_own_thread() and not torch.utils.data.get_worker_info()


def _call(call: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _calls.depth and _is_the_cells_thread(core := current()):
        args, kwargs = _before_the_outermost_call(core, model, args, kwargs)
    if isinstance(model, SEQUENCE_LAYERS):
        current().state(BatchSplitter).before_sequence_layer(model, args)
    _calls.depth += 1
    try:
        return call(model, *args, **kwargs)
    finally:
        _calls.depth -= 1


def _before_the_outermost_call(core: Core, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Moves a model or batch that an earlier cell or a file left on the host, and marks the batch as split."""
    weight, inputs = next(model.parameters(), None), tensors_in((args, kwargs))
    if weight is None or not (weight.is_xla or any(tensor.is_xla for tensor in inputs)):
        return args, kwargs

    def upload(value: Any) -> Any:
        # Any other vector may have lengths, which belong on the host.
        is_batch = type(value) is torch.Tensor and value.is_cpu and (value.dim() > 1 or value is inputs[0])
        return value.to(core.runtime.device()) if is_batch else value

    if weight.is_cpu:
        move_in_place(model, core.runtime.device())
    args, kwargs = tuple(map(upload, args)), {name: upload(value) for name, value in kwargs.items()}
    # In this order: once an input is computed, splitting it takes a round trip through the host.
    core.state(BatchSplitter).before_call(model, (args, kwargs))
    core.state(Graphs).before_call(model, has_gradients=torch.is_grad_enabled())
    return args, kwargs


def _apply(apply: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    splitter = current().state(BatchSplitter)
    outer, splitter.is_paused = splitter.is_paused, True
    try:
        result = apply(model, *args, **kwargs)
    finally:
        splitter.is_paused = outer
    current().lasting_state(WeightSharder).add(model.parameters(recurse=False))  # a cast has made new tensors
    return result


def _backward(backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Counts a backward pass as inside a model, since activation checkpointing calls layers from there."""
    _calls.depth += 1
    try:
        backward(*args, **kwargs)
    finally:
        _calls.depth -= 1
    if not _calls.depth:
        current().lasting_state(WeightSharder).after_backward()
