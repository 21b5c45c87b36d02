"""Ends a run that trains nothing, or whose weights are no longer finite. It adds no graph and no collective."""

import gc
import time
import weakref
from typing import Any

import torch

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.protocol import counters as c
from tpu_magic.protocol.job import ONE_PROGRAM, RETURN_VALUE
from tpu_magic.transfer.models import find_models, parameters_of
from tpu_magic.units import counted
from tpu_magic.worker.checks.checksums import telling_weights
from tpu_magic.worker.core import Core

# Steps in a row without a gradient. Once something has been trained, a loop may well skip a few.
_IDLE_STEPS, _IDLE_STEPS_LATER = 3, 50
_SAMPLE_EVERY = 256
# A search for the learning rate, or a loop that goes back to its last good weights, gets this long.
_BAD_STEPS, _BAD_SECONDS = 20, 30
_SEARCHED = 20_000


def _has_gradient(optimizer: Any) -> bool:
    return any(weight.grad is not None for group in optimizer.param_groups for weight in group["params"])


class GradientWatch:
    """Follows whether the backward passes reach the optimizers, on one core during one cell."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._had_gradient = self._has_trained = False
        self._idle = self._backwards = 0
        # For an optimizer on the host that has never had a gradient: the backward passes at each of its steps.
        self._on_the_host: weakref.WeakKeyDictionary[Any, set[int] | None] = weakref.WeakKeyDictionary()

    def before_step(self, optimizer: Any) -> None:
        """Notes whether there are gradients.

        Some optimizers clear the gradients in their step, and some compute them there.
        """
        self._had_gradient = _has_gradient(optimizer)

    def after_step(self, optimizer: Any) -> None:
        earlier, self._backwards = self._backwards, self._core.scalars.backwards
        if self._had_gradient or _has_gradient(optimizer):
            self._has_trained, self._idle = True, 0
            self._on_the_host[optimizer] = None
            return
        self._idle += self._backwards > earlier
        if self._backwards and not any(map(self._core.runtime.is_on_device, parameters_of(optimizer))):
            if (passes := self._on_the_host.setdefault(optimizer, set())) is not None:
                passes.add(self._backwards)
                if len(passes) >= _IDLE_STEPS:
                    raise detached(is_on_the_host=True)
        if self._idle >= (_IDLE_STEPS_LATER if self._has_trained else _IDLE_STEPS):
            raise detached(is_on_the_host=False)

    def close(self) -> None:
        if self._idle >= (_IDLE_STEPS if self._has_trained else 1):
            raise detached(is_on_the_host=any(self._on_the_host.values()))


def detached(*, is_on_the_host: bool) -> RunError:
    """Returns the error for an optimizer whose parameters get no gradient."""
    if is_on_the_host:
        message = "The loss is on the device, but the optimizer's parameters are on the CPU and get no gradient."
        return RunError(finding("optimizer-detached", f"{message} Nothing is trained."))
    message = "The backward pass gives none of the optimizer's parameters a gradient, so nothing is trained."
    fix = "build the optimizer anew for the model that you train, and call `zero_grad()` before `backward()`."
    return RunError(finding("optimizer-detached", message, fix=fix))


class FiniteWatch:
    """Ends a cell whose weights are not finite. It reads them only now and then, or once a loss was not finite."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._checked_at = 0
        # The step and the time at which the weights were first seen not to be finite.
        self._bad_since: tuple[int, float] | None = None

    def note(self, optimizer: Any) -> None:
        self._optimizers.add(optimizer)

    def after_sync(self) -> None:
        core, steps = self._core, self._core.slot[c.STEPS]
        # The hosts of one program must all read at the same step.
        is_free = not (core.job.pod and core.job.mode in ONE_PROGRAM)
        is_suspect = self._bad_since or (is_free and core.scalars.non_finite_losses)
        if steps - self._checked_at < (1 if is_suspect else _SAMPLE_EVERY) or core.slot[c.STAGE] != c.Stage.RUNNING:
            return
        self._checked_at = steps
        if not core.fault_guard.call("checking the weights", self._is_sample_spoiled):
            self._bad_since = None
            return
        first, since = self._bad_since = self._bad_since or (steps, time.monotonic())
        if steps - first >= _BAD_STEPS or (is_free and steps - first > 1 and time.monotonic() - since > _BAD_SECONDS):
            self._bad_since = None
            raise self._error("The weights")

    def _is_sample_spoiled(self) -> bool:
        for optimizer in list(self._optimizers):
            weights = [weight for weight in parameters_of(optimizer) if weight.requires_grad]
            if any(map(self._is_spoiled, telling_weights(weights) or sorted(weights, key=torch.numel)[:1])):
                return True
        return False

    def _is_spoiled(self, weight: Any) -> bool:
        if weight.is_meta or weight.layout != torch.strided or torch.nn.parameter.is_lazy(weight):
            return False
        values = getattr(weight, "to_local", weight.detach)().detach().cpu()
        values = values if values.element_size() > 1 else values.float()
        if values.sum().isfinite() or (finite := values.isfinite()).all():
            return False
        # Minus infinity may forbid some entries on purpose, as among the transitions of a CRF.
        is_a_mask = not values.is_complex() and finite.any() and (finite | values.isneginf()).all()
        return not is_a_mask or bool(self._core.scalars.non_finite_losses)

    def close(self) -> None:
        core = self._core
        if not (core.slot[c.STEPS] or core.scalars.backwards):
            return
        if core.fault_guard.call("checking the weights", self._spoiled_part):
            gc.collect()  # a model that the cell has thrown away does not count
            if part := core.fault_guard.call("checking the weights", self._spoiled_part):
                raise self._error(part)

    def _spoiled_part(self) -> str:
        core = self._core
        names = {*core.cell.identifiers, RETURN_VALUE}
        variables = {name: value for name, value in list(vars(core.module).items()) if name in names}
        holders = [(f"The weights of `{path}`", model) for path, model in find_models(variables, _SEARCHED)]
        holders += [("The weights", optimizer) for optimizer in self._optimizers]
        checked: set[int] = set()
        for words, holder in holders:
            weights = [weight for weight in parameters_of(holder) if weight.requires_grad and id(weight) not in checked]
            checked.update(map(id, weights))
            if any(map(self._is_spoiled, telling_weights(weights) if core.rank else weights)):
                return words
        # A function has trained a model of its own, and may have saved it.
        return "The weights" if not checked and core.scalars.non_finite_losses >= _IDLE_STEPS else ""

    def _error(self, subject: str) -> RunError:
        steps = counted(self._core.slot[c.STEPS], "step")
        return RunError(
            finding("nan-loss", f"{subject} are NaN or infinite after {steps}, so the training is spoiled.")
        )
