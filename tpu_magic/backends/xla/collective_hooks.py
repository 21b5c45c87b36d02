"""Follows each core's calls of collectives, for the ledger."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch_xla.core.xla_model as xm

from tpu_magic.backends.xla.advice import Advisor
from tpu_magic.backends.xla.executions import Executions
from tpu_magic.backends.xla.native import native
from tpu_magic.patching import Feature, wrap
from tpu_magic.protocol import board as b
from tpu_magic.worker.replicas import Replicas
from tpu_magic.worker.seat import Seat, current

# By name: the positions and keywords of the tensor and of `groups`. All other collectives call these.
_COLLECTIVES = {
    "all_reduce": ((1, "inputs"), 3),
    "all_gather": ((0, "value"), 2),
    "reduce_scatter": ((1, "input"), 5),
    "all_to_all": ((0, "value"), 4),
    "collective_permute": (None, None),
    "xla_rendezvous": (None, None),
}
# What each of them really does. Virtual cores put their own versions here.
implementations: dict[str, Callable[..., Any]] = {}


def install() -> None:
    for name in _COLLECTIVES:
        implementations[name] = getattr(xm, name)
        wrap(f"torch_xla.core.xla_model:{name}", _watch(name), Feature.TRAINING)


def _watch(name: str) -> Callable[..., Any]:
    tensor_at, groups_at = _COLLECTIVES[name]
    kind, reduces = name.removeprefix("xla_"), "reduce" in name

    def collective(_: Any, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if reduces:
                _note_compiled_reduction()
            return implementations[name](*args, **kwargs)
        seat = current()
        if name == "all_reduce" and seat.world_size > 1:
            _note_pinning(seat, bool(args[4] if len(args) > 4 else kwargs.get("pin_layout", True)))
        slot = seat.slot
        outer = slot[b.WAIT]
        if outer == b.IN_COLLECTIVE or seat.world_size == 1:
            return implementations[name](*args, **kwargs)
        groups = _argument(args, kwargs, groups_at, "groups") if groups_at else None
        value: Any = _argument(args, kwargs, *tensor_at) if tensor_at else None
        # Only calls that every core must make can be compared between cores.
        is_for_all = kind != "collective_permute" and (not groups or sum(map(len, groups)) == seat.world_size)
        call = seat.name_call(kind, _outline(value)) if is_for_all else None
        advisor, start = seat.state(Advisor), time.monotonic_ns()
        # Reducing a lone number is for the log, and no sign that the gradients are reduced.
        advisor.reductions += reduces and (type(value) is not torch.Tensor or value.numel() > 1)
        if reduces:
            is_over_all = not groups or len(groups[0]) == seat.world_size
            seat.state(Replicas).note_reduction(value, is_all_reduce=name == "all_reduce" and is_over_all)
        is_lazy = kind != "rendezvous" and Executions.are_lazy and not native._get_use_eager_mode()
        if not is_lazy:
            _run_now(seat, call)
        slot[b.WAIT] = b.IN_COLLECTIVE
        try:
            result = implementations[name](*args, **kwargs)
        finally:
            slot[b.WAIT] = outer
            slot[b.TICKS] += 1
            advisor.waited_ns += time.monotonic_ns() - start
        if is_lazy:
            seat.state(Executions).trace(call, next(iter(result), None) if type(result) in (list, tuple) else result)
        return result

    return collective


def pins_layout() -> bool:
    """For an all-reduce of ours: as the others in its graph. DDP's do not pin, and torch_xla's default does."""
    return current().state(Executions).pins_layout is not False


def _note_pinning(seat: Seat, is_pinned: bool) -> None:
    executions = seat.state(Executions)
    if seat.job.layout.virtual and executions.pins_layout not in (None, is_pinned):
        # In the words of a TPU's compiler, which would say so at the next sync.
        raise RuntimeError("HloModule has a mix of layout constrained and unconstrained AllReduce instructions.")
    executions.pins_layout = None if native._get_use_eager_mode() else is_pinned


@torch.compiler.assume_constant_result
def _note_compiled_reduction() -> bool:
    """torch.compile calls this as it traces. What it has compiled runs no hook."""
    Replicas.has_compiled_reduction = True
    return True


def _run_now(seat: Seat, call: int | None) -> None:
    """Such a call begins with a sync."""
    seat.state(Executions).before_sync()
    if call is not None:
        seat.count_execution(call)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, keyword: str) -> Any:
    return args[position] if len(args) > position else kwargs.get(keyword)


def _outline(value: Any) -> tuple[Any, ...]:
    """Of a list only the ends: the shapes of all gradients would cost more than the rest of the hooks."""
    if type(value) in (list, tuple) and value:
        return "of", len(value), "tensors, from", getattr(value[0], "shape", ""), "to", getattr(value[-1], "shape", "")
    return ("of", value.dtype, value.shape) if isinstance(value, torch.Tensor) else ()
