"""Follows a cell's calls of models, backward passes and steps, and ends its process once the loop has come round."""

import math
import os
import sys
import time
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tpu_magic.patching import Feature, unpatched, wrap
from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.protocol.estimate import Block, Footprint
from tpu_magic.protocol.frames import Place, current_place
from tpu_magic.tpus import state_to_expect
from tpu_magic.transfer.models import parameters_of
from tpu_magic.worker.core import Core, current, local_cores
from tpu_magic.worker.estimate.batches import Batches, Pass
from tpu_magic.worker.estimate.layers import Layers
from tpu_magic.worker.estimate.operations import Operations
from tpu_magic.worker.estimate.variants import ModelCall, trace_variants
from tpu_magic.worker.reporting.loop_progress import Round, rounds_around
from tpu_magic.worker.training.placement import batch_axis, map_batch, move_tensor_in_place, tensors_in

META = torch.device("meta")
# How long we wait for a first step, and how many steps for an optimizer that steps more rarely than another.
_MOST_SECONDS, _MOST_STEPS = 120, 10
_BATCHES_OF_A_PREDICTION, _MOST_CALLS = 2, 16


def install() -> None:
    wrap("torch:nn.Module.__call__", _call, Feature.GPU_CODE)
    wrap("torch:nn.Module.to", _move, Feature.GPU_CODE)
    wrap("torch.autograd:backward", _backward, Feature.GPU_CODE)
    for name in ("__init__", "__setstate__"):  # one from an earlier cell is unpickled
        wrap(f"torch.optim.optimizer:Optimizer.{name}", _note_optimizer, Feature.GPU_CODE)
    register_module_parameter_registration_hook(_without_values)
    register_optimizer_step_pre_hook(lambda optimizer, *_: current().state(Tracer).before_step(optimizer))
    register_optimizer_step_post_hook(lambda optimizer, *_: current().state(Tracer).after_step(optimizer))


def _without_values(layer: Any, name: str, weight: Any) -> None:
    """Moves each new weight to the meta device before it is initialised, so that a model of any size takes no RAM."""
    if local_cores() and type(weight) is torch.nn.Parameter and weight.is_cpu:
        move_tensor_in_place(weight, META)
        current().state(Tracer).meant_for_the_host.add(current().state(Tracer).memory.buffer_of(weight))


def _call(call: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not local_cores() or not current().is_own_thread():
        return call(model, *args, **kwargs)
    tracer = current().state(Tracer)
    if not tracer.layers.running and torch._C._current_graph_task_id() == -1:
        args, kwargs = tracer.before_call(model, args, kwargs)
    tracer.layers.running.append(model)
    try:
        return call(model, *args, **kwargs)
    finally:
        tracer.layers.running.pop()


def _move(move: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    moved = move(model, *args, **kwargs)
    if (device := args[0] if args else kwargs.get("device")) is not None and not isinstance(device, torch.dtype):
        if local_cores() and str(device) != "cpu":
            current().state(Tracer).note_on_the_device(model)
    return moved


def _backward(backward: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    is_outermost = torch._C._current_graph_task_id() == -1
    backward(*args, **kwargs)
    if is_outermost:
        current().state(Tracer).after_backward()


def _note_optimizer(initialize: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
    initialize(optimizer, *args, **kwargs)
    current().state(Tracer).optimizers.setdefault(optimizer, 0)


class Tracer:
    """Gathers the `Footprint` of one cell."""

    def __init__(self, core: Core) -> None:
        self._core, self.layers = core, Layers(core)
        self.operations = Operations(self.layers.owner)
        self.memory = self.operations.memory
        # By optimizer, its steps so far.
        self.optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        # The weights of models that the code has not moved, and may never move.
        self.meant_for_the_host: set[Any] = set()
        self._places: Counter[Place] = Counter()
        self._calls: list[ModelCall] = []
        self._rows = self._backward_passes = self._expected_state = self._steps = 0
        # When the first model was called, on the clock and in operations.
        self._began: tuple[float, int] | None = None
        # The FLOPs from before the first call with gradients, as of an evaluation, and those up to the latest step.
        self._flops_before: int | None = None
        self._flops = 0
        # What the cell had on the device at its latest step, since it may free that before it ends.
        self._state: Counter[Block] = Counter()
        self._pass: Pass | None = None
        self._first_step = (0, False, 0)
        self._is_over = False
        # A Trainer says this itself.
        self.total_steps = 0
        # Among how many cores accelerate would divide a loader, of which this process gets all.
        self.cores_of_a_loader = 1

    def note_on_the_device(self, model: Any) -> None:
        self.layers.add(model)
        weights = [own for own in self.layers.weights() if own.is_meta]
        self.meant_for_the_host.difference_update(map(self.memory.buffer_of, weights))
        expected = sum(state_to_expect(own.nbytes, is_trained=own.requires_grad) for own in weights)
        self._expected_state = max(self._expected_state, expected)

    def before_call(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Marks the batch of a call from outside any model. If the loop has come round, it ends the cell instead."""
        if self._is_over or not any(own.is_meta for own in model.parameters()):
            return args, kwargs
        self._core.slot[c.TICKS] += 1
        self._places[place := current_place()] += 1
        if self._has_seen_enough(self._places[place]):
            self.finish_early()
        if model not in self.layers.names or not self._began:
            self.note_on_the_device(model)
        self._began = self._began or (time.monotonic(), self.memory.now + 1)
        args, kwargs = self._with_the_batch_marked(model, args, kwargs)
        if torch.is_grad_enabled() and not self._backward_passes and len(self._calls) < _MOST_CALLS:
            self._flops_before = self.operations.flops if self._flops_before is None else self._flops_before
            inputs = map_batch((args, kwargs), lambda own: own.detach() if isinstance(own, torch.Tensor) else own)
            self._calls.append(ModelCall(model, *inputs, torch.is_autocast_enabled("cpu")))  # type: ignore[call-arg]
        return args, kwargs

    def _has_seen_enough(self, visits: int) -> bool:
        if self._began and time.monotonic() > self._began[0] + _MOST_SECONDS:
            return True
        if self._steps:
            return visits > 1 and (all(self.optimizers.values()) or self._steps >= _MOST_STEPS)
        if self._backward_passes and not self.optimizers:  # the code updates the weights by itself
            return visits > 1
        return visits > _BATCHES_OF_A_PREDICTION and not self._core.cell.may_train

    def _with_the_batch_marked(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = [own for own in tensors_in((args, kwargs)) if own.dim() and not isinstance(own, torch.nn.Parameter)]
        if not inputs:
            return args, kwargs
        latest, first = self._core.state(Batches).latest, inputs[0]
        axis = batch_axis(model, first, latest.batch_size if latest else 0) if first.dim() > 1 else 0
        if not self._calls and not self._backward_passes:
            self._rows, self._pass = first.shape[axis], latest

        def marked(value: Any) -> Any:
            if not any(value is own for own in inputs) or (value.is_cpu and value.dim() == 1 and value is not first):
                return value
            # A slice of data that lies on the device must not make all of that count as the batch.
            if self.memory.buffer_of(value := value.to(META)).kind != "activations":
                self.memory.buffer_of(value := value.clone()).kind = "activations"
            return value

        return map_batch((args, kwargs), marked)

    def after_backward(self) -> None:
        self._began = self._began or (time.monotonic(), 0)
        self._backward_passes += not self._is_over
        self._note_gradients(list(self.layers.weights()))

    def _note_gradients(self, weights: list[Any]) -> None:
        for weight in weights:
            if weight.is_meta and weight.grad is not None:
                self.memory.buffer_of(weight.grad).kind = "gradients"

    def before_step(self, optimizer: Any) -> None:
        if self.optimizers.get(optimizer, 0) >= _MOST_STEPS:  # a loop that calls no model
            self.finish_early()
        self._note_gradients(parameters_of(optimizer))

    def after_step(self, optimizer: Any) -> None:
        if not any(own.is_meta for own in parameters_of(optimizer)):
            return
        self.optimizers[optimizer] = self.optimizers.get(optimizer, 0) + 1
        if not self._steps:
            self._first_step = (*self._length_of_the_run(), self._backward_passes)
        self._steps, self._flops = max(self.optimizers.values()), self.operations.flops
        self._state = self._lasting_blocks()

    def _length_of_the_run(self) -> tuple[int, bool]:
        """Returns, at the first step, the number of steps in all, and whether a loop may end early."""
        rounds = list(rounds_around(sys._getframe(), self._core.epochs))
        if self.total_steps or not rounds:
            return self.total_steps, False
        if rounds[-1] is None and self._pass and self._pass.length:
            done = min(len(self._pass.given), self._backward_passes or 1)  # accelerate fetches one batch ahead
            rounds[-1] = Round("batch", done - 1, math.ceil(self._pass.length / self.cores_of_a_loader))
        known = [own for own in rounds if own]
        if rounds[-1] is None:
            return 0, False
        return math.prod(own.total for own in known) // (known[-1].done + 1), any(own.may_end_early for own in known)

    def _lasting_blocks(self) -> Counter[Block]:
        weights = {own: name for own, name in self.layers.weights().items() if own.is_meta}
        trained = {own: optimizer for optimizer in list(self.optimizers) for own in parameters_of(optimizer)}
        blocks: Counter[Block] = Counter()
        buffers: dict[Any, None] = {}
        for weight in [own for own in {**weights, **trained} if own.is_meta]:
            owner, optimizer = weights.get(weight, "Other weights"), trained.get(weight)
            state = tensors_in(optimizer.state.get(weight, {})) if optimizer else []
            for kind, tensor in [("weights", weight), *(("optimizer state", own) for own in state if own.is_meta)]:
                buffer = self.memory.buffer_of(tensor)
                buffer.kind, buffer.owner, buffers[buffer] = kind, owner, None  # type: ignore[assignment]
            if self._backward_passes and weight.requires_grad and (optimizer or weight.grad is not None):
                blocks[Block("gradients", tuple(weight.shape), weight.element_size(), owner)] += 1
        others = (own for own in self.memory.lasting(self._began[1] if self._began else self.memory.now + 1))
        blocks.update(own.block._replace(kind="other tensors") for own in others if own not in self.meant_for_the_host)
        return blocks + Counter(own.block for own in buffers)

    def footprint(self) -> Footprint:
        self._is_over, (steps, may_end_early, passes) = True, self._first_step
        state = self._state if self._steps else self._lasting_blocks()
        blocks = {**state, **self.memory.peak(self._began[1] if self._began else self.memory.now + 1)}
        rounds = self._steps or self._backward_passes or min(max(self._places.values(), default=1), 2)
        flops = ((self._flops if self._steps else self.operations.flops) - (self._flops_before or 0)) // rounds
        return Footprint(
            blocks,
            self._rows,
            flops,
            trace_variants(self._calls if self._backward_passes else [], self.memory),
            self._expected_state,
            passes or min(self._backward_passes, 1),
            has_stepped=bool(self._steps),
            is_cut_short=not all(self.optimizers.values()),
            steps=steps,
            may_end_early=may_end_early,
            shapes=self._pass.shapes if self._pass else None,
            usual_share=self._pass.usual_share(self._backward_passes) if self._pass else 1.0,
        )

    def report(self) -> None:
        if not self._is_over:
            self._core.emit(e.Traced(self.footprint()))

    def finish_early(self) -> NoReturn:
        """Ends the process here. An exception would run `finally` blocks, and a bare `except` would go on."""
        self.report()
        self._core.enter(c.Stage.RETURNED)
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        self._core.enter(c.Stage.DONE)
        unpatched(os._exit)(0)
        raise SystemExit
