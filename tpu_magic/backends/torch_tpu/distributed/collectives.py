"""Enters each core's collectives in its collective log, and packs many tensors into a few collectives.

TorchTPU counts no collectives, so torch.distributed's functions are wrapped.
"""

import contextlib
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import traceable_collective_remaps

from tpu_magic.backends.torch_tpu.distributed.process_group import wrap_in_both
from tpu_magic.patching import Feature, wrap
from tpu_magic.protocol import counters as c
from tpu_magic.protocol.frames import user_frame
from tpu_magic.worker.checks.replicas import Replicas
from tpu_magic.worker.checks.training_warnings import StepAdvisor
from tpu_magic.worker.core import AnyExchange, Core, current, local_cores, wait_for_ever

# In these the first argument has the same shape on every core.
_OF_ONE_SHAPE = """
    all_reduce all_reduce_coalesced reduce broadcast gather scatter all_gather_single all_gather_into_tensor
    reduce_scatter reduce_scatter_single reduce_scatter_tensor
""".split()
_OTHERS = """
    barrier all_gather all_to_all all_to_all_single all_gather_object gather_object broadcast_object_list
    scatter_object_list
""".split()
_BETWEEN_TWO = ("send", "recv")
_ALIKE = ("src", "dst", "group_src", "group_dst", "op")
# Bounds the device memory that a collective takes beside its tensors.
_BUCKET_BYTES = 64 * 2**20


class CallComparer:
    """Makes virtual cores compare their calls before each collective, and wait for ever if they differ, as on a TPU.

    gloo would fail there instead, and the core that fails need not be the one at fault.
    """

    exchange: AnyExchange | None = None

    @classmethod
    def enter(cls, core: Core, call: object) -> None:
        if cls.exchange and any(other != call for other in cls.exchange.swap(core.place, range(core.world_size), call)):
            wait_for_ever()


def install() -> None:
    for name in (*_OF_ONE_SHAPE, *_OTHERS, *_BETWEEN_TWO):
        if original := getattr(dist, name, None):
            wrap_in_both(name, _watch(name, list(inspect.signature(original).parameters)), Feature.WATCHING)
            # torch.compile knows a collective by its function, and puts a node in its place.
            if original in traceable_collective_remaps:
                traceable_collective_remaps[getattr(dist, name)] = traceable_collective_remaps[original]
    wrap(
        "torch._dynamo.variables.functions:CollectiveFunctionRewriteVariable.call_function",
        _note_compiled,
        Feature.WATCHING,
    )


def _note_compiled(rewrite: Callable[..., Any], variable: Any, *args: Any, **kwargs: Any) -> Any:
    Replicas.has_compiled_reduction |= "reduce" in variable.fn.__name__
    return rewrite(variable, *args, **kwargs)


def _watch(kind: str, parameters: list[str]) -> Callable[..., Any]:
    def collective(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not local_cores():
            return original(*args, **kwargs)
        given, core = {**dict(zip(parameters, args, strict=False)), **kwargs}, current()
        first = given.get(parameters[0])
        if "reduce" in kind:  # a lone number is for the log, and no sign that the gradients are reduced
            core.state(StepAdvisor).reductions += not isinstance(first, torch.Tensor) or first.numel() > 1
            is_over_all = given.get("group") is None or dist.get_world_size(given["group"]) == core.world_size
            core.state(Replicas).note_reduction(first, is_all_reduce=kind.startswith("all_reduce") and is_over_all)
        detail = _signature(first) if kind in _OF_ONE_SHAPE else ()
        detail += tuple(f"{name}={_worded(given[name])}" for name in _ALIKE if _is_chosen(given.get(name)))
        with watched(core, kind, detail, given.get("group"), is_for_all=kind not in _BETWEEN_TWO):
            return original(*args, **kwargs)

    return collective


def _is_chosen(value: Any) -> bool:
    return value is not None and _worded(value) != "SUM"


def _worded(value: Any) -> str:
    return str(getattr(getattr(value, "op", value), "name", value))


def _signature(value: Any) -> tuple[Any, ...]:
    if isinstance(value, list | tuple):
        return "of", len(value), "tensors"
    return ("of", value.dtype, value.shape) if isinstance(value, torch.Tensor) else ()


@contextlib.contextmanager
def watched(core: Core, kind: str, detail: Any, group: Any = None, *, is_for_all: bool = True) -> Iterator[None]:
    """Marks the core as inside a collective, and logs the call if every core must make it.

    Only such calls can be compared between cores.
    """
    slot, outer, start = core.slot, core.slot[c.WAIT], time.monotonic_ns()
    if outer == c.IN_COLLECTIVE or core.world_size == 1:
        yield
        return
    if is_for_all := is_for_all and (group is None or dist.get_world_size(group) == core.world_size):
        # Autograd runs DDP's hook on a thread of its own, while the core's waits in backward().
        frame = user_frame(sys._getframe()) or user_frame(sys._current_frames().get(slot[c.THREAD_IDENT]))
        core.count_execution(core.name_call(kind, detail, frame))
    slot[c.WAIT] = c.IN_COLLECTIVE
    try:
        if is_for_all:
            CallComparer.enter(core, (kind, detail))
        yield
    except KeyboardInterrupt:
        slot[c.TORN] = 1
        raise
    finally:
        slot[c.WAIT] = outer
        slot[c.TICKS] += 1
        core.state(StepAdvisor).waited_ns += time.monotonic_ns() - start


def _buckets(tensors: list[Any]) -> Iterator[list[Any]]:
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        bucket, size = list[Any](), 0
        for tensor in (tensor for tensor in tensors if tensor.dtype == dtype):
            if bucket and size + tensor.nbytes > _BUCKET_BYTES:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket


@torch.no_grad()
def in_buckets(tensors: list[Any], collective: Callable[[Any], object]) -> None:
    """Runs `collective`, which changes a flat tensor in place, over the tensors in a few large buckets."""
    for bucket in _buckets(tensors):
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        collective(flat)
        parts = flat.split([tensor.numel() for tensor in bucket])
        torch._foreach_copy_(bucket, [part.view(tensor.shape) for part, tensor in zip(parts, bucket, strict=True)])
