"""Enters each core's collectives in its ledger. TorchTPU counts none, so torch.distributed's functions are wrapped."""

import contextlib
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import traceable_collective_remaps

from tpu_magic.backends.torch_tpu.group import wrap_in_both
from tpu_magic.patching import Feature, wrap
from tpu_magic.protocol import board as b
from tpu_magic.protocol.frames import user_frame
from tpu_magic.worker.advice import StepAdvisor
from tpu_magic.worker.replicas import Replicas
from tpu_magic.worker.seat import AnyExchange, Seat, current, seats, wait_for_ever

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


class Gate:
    """Virtual cores meet here before each collective. Where the calls differ, gloo would fail, and a TPU waits."""

    exchange: AnyExchange | None = None

    @classmethod
    def enter(cls, seat: Seat, call: object) -> None:
        if cls.exchange and any(other != call for other in cls.exchange.swap(seat.place, range(seat.world_size), call)):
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
        if torch.compiler.is_compiling() or not seats():
            return original(*args, **kwargs)
        given, seat = {**dict(zip(parameters, args, strict=False)), **kwargs}, current()
        first = given.get(parameters[0])
        if "reduce" in kind:  # a lone number is for the log, and no sign that the gradients are reduced
            seat.state(StepAdvisor).reductions += not isinstance(first, torch.Tensor) or first.numel() > 1
            is_over_all = given.get("group") is None or dist.get_world_size(given["group"]) == seat.world_size
            seat.state(Replicas).note_reduction(first, is_all_reduce=kind.startswith("all_reduce") and is_over_all)
        detail = _outline(first) if kind in _OF_ONE_SHAPE else ()
        detail += tuple(f"{name}={_worded(given[name])}" for name in _ALIKE if _is_chosen(given.get(name)))
        with watched(seat, kind, detail, given.get("group"), is_for_all=kind not in _BETWEEN_TWO):
            return original(*args, **kwargs)

    return collective


def _is_chosen(value: Any) -> bool:
    return value is not None and _worded(value) != "SUM"


def _worded(value: Any) -> str:
    return str(getattr(getattr(value, "op", value), "name", value))


def _outline(value: Any) -> tuple[Any, ...]:
    if isinstance(value, list | tuple):
        return "of", len(value), "tensors"
    return ("of", value.dtype, value.shape) if isinstance(value, torch.Tensor) else ()


@contextlib.contextmanager
def watched(seat: Seat, kind: str, detail: Any, group: Any = None, *, is_for_all: bool = True) -> Iterator[None]:
    """Only calls that every core must make can be compared between cores."""
    slot, outer, start = seat.slot, seat.slot[b.WAIT], time.monotonic_ns()
    if outer == b.IN_COLLECTIVE or seat.world_size == 1:
        yield
        return
    if is_for_all := is_for_all and (group is None or dist.get_world_size(group) == seat.world_size):
        # Autograd runs DDP's hook on a thread of its own, while the core's waits in backward().
        frame = user_frame(sys._getframe()) or user_frame(sys._current_frames().get(slot[b.THREAD_IDENT]))
        seat.count_execution(seat.name_call(kind, detail, frame))
    slot[b.WAIT] = b.IN_COLLECTIVE
    try:
        if is_for_all:
            Gate.enter(seat, (kind, detail))
        yield
    except KeyboardInterrupt:
        slot[b.TORN] = 1
        raise
    finally:
        slot[b.WAIT] = outer
        slot[b.TICKS] += 1
        seat.state(StepAdvisor).waited_ns += time.monotonic_ns() - start
