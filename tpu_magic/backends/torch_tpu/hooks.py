"""Follows steps, and the places where a core waits for its device."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.eval_frame import skip_code

from tpu_magic.backends.torch_tpu import norms
from tpu_magic.patching import OPTIONAL, Feature, wrap
from tpu_magic.protocol import counters as c
from tpu_magic.worker.checks.training_warnings import StepAdvisor
from tpu_magic.worker.core import Core, current, local_cores
from tpu_magic.worker.debugging.debugger import Debugger
from tpu_magic.worker.reporting.step_hooks import after_sync, install_step_hooks
from tpu_magic.worker.training.placement import swap_parameters


class _Programs:
    """Counts the programs seen so far. Each operation compiles by itself, so only growth between steps matters."""

    def __init__(self, _: Core) -> None:
        self.met = 0


class WaitedForTheDevice:
    """Adds up a core's waits for its device. TorchTPU has no timer of its own for the programs that it runs."""

    def __init__(self, _: Core) -> None:
        self.nanoseconds = 0


def install(programs_met: Callable[[], int], programs_run: Callable[[], int]) -> None:
    def after_step(core: Core, optimizer: Any) -> None:
        advisor, programs = core.state(StepAdvisor), core.state(_Programs)
        advisor.after_step(optimizer)
        core.scalars.release()
        if not core.runtime.reads_in_the_background():
            # On every core, so that all end their programs here, though only core 0 reads the loss.
            torch.accelerator.synchronize()
            core.fault_guard.call("fetching values to plot", core.scalars.publish)
        after_sync(core)
        before, programs.met = programs.met, programs_met()
        # A host that is far ahead sees the first step's programs arrive during many steps, few of them twice.
        if before < programs.met < programs_run() / 2:
            advisor.note_compile()

    install_step_hooks(after_step)


def install_for_the_device() -> None:
    for name in ("item", "tolist", "cpu", "__float__", "__int__", "__bool__", "__index__"):
        wrap(f"torch:Tensor.{name}", _read, Feature.WATCHING)
    norms.install()
    wrap("torch:accelerator.synchronize", _synchronize, Feature.WATCHING)
    wrap("torch:nn.Module.to", _keeping_parameters, Feature.TRAINING)
    wrap("torch:nn.Module.tpu", lambda _, model, device=None: model.to(current().runtime.device()), OPTIONAL)
    # After a graph break, torch.compile would try to compile these frames. All patches share the first.
    for function in (torch.Tensor.item, _read):
        skip_code(function.__code__)


def _read(read: Callable[..., Any], tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or tensor.is_cpu:
        return read(tensor, *args, **kwargs)
    return _waiting(c.IN_READ, read, tensor, *args, **kwargs)


def _synchronize(synchronize: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    _waiting(c.IN_SYNC, synchronize, *args, **kwargs)


@torch.compiler.disable
def _waiting(wait: int, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes the call with the core marked as waiting. On a TPU collectives return at once, and cores wait here."""
    if not local_cores() or not (core := current()).is_own_thread() or core.slot[c.WAIT] != c.NOT_WAITING:
        return call(*args, **kwargs)
    if core.slot[c.PAUSED]:
        core.state(Debugger).before_read(False)
    core.slot[c.WAIT], start = wait, time.monotonic_ns()
    try:
        return call(*args, **kwargs)
    finally:
        core.slot[c.WAIT] = c.NOT_WAITING
        core.state(StepAdvisor).waited_ns += (waited := time.monotonic_ns() - start)
        core.lasting_state(WaitedForTheDevice).nanoseconds += waited


def _keeping_parameters(move: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """Moves a model and keeps its Parameter objects.

    torch's own switch for this raises where it cannot swap, also for a change of type.
    """
    target = torch._C._nn._parse_to(*args, **kwargs)[0]
    if target and target.type == "tpu" and all(parameter.grad is None for parameter in model.parameters()):
        swap_parameters(model, current().runtime.device())
    return move(model, *args, **kwargs)
