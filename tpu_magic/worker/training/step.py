"""Implements `tpu.step` and `tpu.gather`.

`tpu.gather` works on the host, so it takes values of any type and shape, and has no graph to compile.
"""

import math
import weakref
from numbers import Real
from typing import Any

import torch

from tpu_magic.transfer.cpu_pickling import Message
from tpu_magic.transfer.models import parameters_of
from tpu_magic.worker.checks.spoiled_run import detached
from tpu_magic.worker.core import Core


class Stepper:
    """Makes the steps of `tpu.step` on one core."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._checked: weakref.WeakSet[Any] = weakref.WeakSet()

    def step(self, optimizer: Any, clip: float | None) -> None:
        runtime = self._core.runtime
        if not hasattr(optimizer, "param_groups"):
            raise TypeError(f"tpu.step takes an optimizer, not a {type(optimizer).__name__}.")
        if clip is not None and not (isinstance(clip, Real) and 0 < clip <= math.inf):
            raise ValueError(f"tpu.step's `clip` is the largest norm of the gradients, such as 1.0, not {clip!r}.")
        parameters = [parameter for parameter in parameters_of(optimizer) if parameter.grad is not None]
        if optimizer not in self._checked:
            self._check(optimizer, parameters)
        runtime.average_gradients(optimizer, parameters, for_clipping=clip is not None)
        if clip is not None and parameters:
            scale = (clip / (runtime.gradient_norm(parameters) + 1e-6)).clamp(max=1)
            for parameter in parameters:
                parameter.grad.mul_(scale)
        try:
            optimizer.step()
        except KeyboardInterrupt:  # it comes at the step's end, and kept cores go on from here
            optimizer.zero_grad()
            raise
        optimizer.zero_grad()
        runtime.sync()

    def _check(self, optimizer: torch.optim.Optimizer, with_gradients: list[Any]) -> None:
        """Checks the gradients at an optimizer's first step. Later ones may well skip the backward pass."""
        is_on_device = all(map(self._core.runtime.is_on_device, with_gradients or parameters_of(optimizer)))
        if self._core.scalars.backwards and not with_gradients:
            raise detached(is_on_the_host=not is_on_device)
        if not is_on_device:
            raise ValueError(
                "The optimizer's parameters are on the CPU. Call tpu.replicate(model), and then build the optimizer."
            )
        if not with_gradients:
            raise ValueError("tpu.step found no gradient. Call loss.backward() first, on this optimizer's model.")
        self._checked.add(optimizer)


def gather(core: Core, kind: str, value: Any) -> list[Any]:
    """Returns every core's value, in rank order. Only calls of one `kind` pair up, so each caller names its own."""
    # A peer's pending collective could otherwise wait for ours while we wait for the peer.
    core.runtime.sync()
    namespace = vars(core.module)
    return [offer.open(namespace) for offer in core.swap(kind, Message.of(value, namespace))]
