"""Samples a core's weights and batches, so that the kernel can tell whether the cores train one model on all the data.

It adds no collective and no graph. `watch/replicas.py` compares the samples.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from tpu_magic.protocol import counters as c
from tpu_magic.protocol import events as e
from tpu_magic.transfer.models import parameters_of
from tpu_magic.worker.checks.checksums import checksum, telling_weights
from tpu_magic.worker.core import Core
from tpu_magic.worker.reporting.adaptations import is_for_gpus
from tpu_magic.worker.training.placement import tensors_in
from tpu_magic.worker.training.seeding import Seeds

_STEPS_WITH_BATCHES = 6
# Weights are sampled after 2, 4, 8 and so on steps, and from then on at this distance.
_LONGEST_GAP = 256
_VALUES_OF_A_WEIGHT = 32
# Code with these may average its weights by hand, now and then.
_OWN_REDUCTIONS = frozenset({"all_reduce"})
# Code with these has a use for a model on each core.
_PER_CORE_RESULTS = frozenset({"gather", "mesh_reduce", "all_gather_object", "fold", "folds"})
_EACH_BY_ITSELF = (
    "The cores do not average their gradients, so each trains the model by itself, and this is no quicker than one "
    "chip. If the code is meant for one GPU, add `--mode single`, which splits each batch over all chips."
)


@dataclass
class _Optimizer:
    """Holds what is known of one optimizer."""

    number: int
    steps: int = 0
    reductions: int = 0
    # Some of its weights.
    sampled: list[Any] = field(default_factory=list)
    is_reduced: bool = False
    # The versions of those weights at its last step.
    versions: list[int] = field(default_factory=list)


class Replicas:
    """Samples one core's weights and batches during one cell. With only one core it does nothing."""

    has_compiled_reduction = False

    def __init__(self, core: Core) -> None:
        self._core, self._is_active = core, core.world_size > 1
        self._optimizers: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
        self._count = self._reductions = self._largest_reduced = self._steps = 0
        # The shapes that were all-reduced over all cores, while an optimizer has made fewer than two steps.
        self._shapes: set[Any] | None = set()
        self._is_sharding = self._has_split_data = False
        self._due: list[weakref.ref[Any]] = []
        # Since the last step: checksums of what went to the device, and what may explain a difference in the loss.
        self._uploads: list[int] = []
        self._has_loader = self._has_noise = self._is_augmented = self._has_drawn = False
        self._device_state: Any = None
        self._loss: Any = None
        self._batch: tuple[int, int, Any] | None = None

    @property
    def watches_batches(self) -> bool:
        return self._is_active and self._steps < _STEPS_WITH_BATCHES

    def note_reduction(self, tensors: Any, *, is_all_reduce: bool) -> None:
        """Notes a reduction.

        After any other than an all-reduce over all cores, the cores may have different weights on purpose.
        """
        self._reductions += is_all_reduce
        self._is_sharding |= not is_all_reduce
        if is_all_reduce and (self._shapes is not None or self._core.cell.identifiers & _OWN_REDUCTIONS):
            shapes = {tensor.shape for tensor in tensors_in(tensors)}
            self._largest_reduced = max(self._largest_reduced, 0, *(shape.numel() for shape in shapes))
            self._shapes = None if self._shapes is None else self._shapes | shapes

    def note_pass(self, loader: Any) -> None:
        self._has_split_data = getattr(loader, "is_one_cores_share", False) is True or any(
            map(_is_split, _samplers(loader))
        )

    def note_fetch(self, workers: int) -> None:
        self._has_loader = True
        self._is_augmented |= not self._has_split_data and (workers > 0 or self._core.state(Seeds).has_drawn)

    def note_noise(self, noise: Any) -> None:
        self._has_noise = self._has_noise or (self.watches_batches and noise.is_cpu and self._steps > 0)

    def note_upload(self, batch: Any) -> None:
        if self.watches_batches:
            self._core.fault_guard.call("comparing the batches", self._add_upload, batch)

    def _add_upload(self, batch: Any) -> None:
        arrays = [batch] if type(batch).__name__ == "ndarray" else []
        for tensor in [*tensors_in(batch), *map(torch.as_tensor, (array.copy() for array in arrays))]:
            if not (tensor.is_cpu and tensor.layout == torch.strided and tensor.numel() > 1):
                continue
            # Augmentation differs by core, and the labels still show which samples these are.
            is_telling = not (self._is_augmented and tensor.is_floating_point())
            if is_telling and (tensor != tensor.flatten()[0]).any():
                self._uploads.append(checksum(tensor))

    def note_loss(self, loss: Any) -> None:
        if self.watches_batches:
            self._loss = loss
            self._has_drawn |= self._device_state != self._core.runtime.random_state()

    def after_step(self, optimizer: Any, in_ddp: Callable[[], set[int]]) -> None:
        """Notes a step, and which samples are due. `in_ddp` returns the ids of the weights that DDP averages."""
        if not self._is_active:
            return
        if (known := self._optimizers.get(optimizer)) is None:
            known = self._optimizers[optimizer] = _Optimizer(self._count)
            self._count, self._shapes = self._count + 1, set()
        known.steps += 1
        has_reduced, known.reductions = self._reductions > known.reductions, self._reductions
        if known.steps == 2:
            self._choose(known, parameters_of(optimizer), in_ddp())
        elif known.is_reduced and not has_reduced and not in_ddp():
            known.sampled, known.is_reduced = [], False  # from here on, each core goes its own way
        known.versions = [weight._version for weight in known.sampled]
        if known.sampled and (known.steps & (known.steps - 1) == 0 or known.steps % _LONGEST_GAP == 0):
            self._due.append(weakref.ref(optimizer))
        if self.watches_batches:
            self._end_batch(known)
        if (known.number, known.steps, self._core.rank) == (0, 2, 0) and self._has_idle_distributed_code(in_ddp()):
            self._core.notify(_EACH_BY_ITSELF)

    def _has_idle_distributed_code(self, in_ddp: set[int]) -> bool:
        """Returns whether code for GPUs averages no gradients.

        A script may have its distributed code under `if distributed:`, and that code is why `auto` has run it on each
        core.
        """
        is_averaged = in_ddp or self._reductions or self._is_sharding or self.has_compiled_reduction
        return is_for_gpus(self._core) and not is_averaged

    def _choose(self, known: _Optimizer, weights: list[Any], in_ddp: set[int]) -> None:
        trained = [weight for weight in weights if weight.requires_grad and self._core.runtime.is_on_device(weight)]
        shapes = () if self._is_sharding else self._shapes or ()  # a shard may have the shape of another weight
        reduced = [weight for weight in trained if id(weight) in in_ddp or weight.shape in shapes]
        known.is_reduced = bool(reduced)
        known.sampled = telling_weights(reduced or (trained if self._are_meant_to_be_one(weights) else []))
        if all(other.steps > 1 for other in self._optimizers.values()):
            self._shapes = None

    def _are_meant_to_be_one(self, weights: list[Any]) -> bool:
        """Returns whether weights whose gradients are not averaged should be alike.

        One fold on each core is no fault.
        """
        words = self._core.cell.identifiers
        if self._is_sharding or self.has_compiled_reduction:
            return False
        is_replicated = any(id(weight) in self._core.lasting_state(Replicated).ids() for weight in weights[:1])
        return self._has_split_data or (is_replicated and not words & _PER_CORE_RESULTS)

    def _end_batch(self, known: _Optimizer) -> None:
        self._steps += 1
        # Noise that stands in for data is alike on all cores by design.
        has_data = bool(self._uploads) and (self._has_loader or not self._has_noise)
        is_explained = self._has_drawn or self._is_augmented
        if has_data and known.is_reduced and not (is_explained and self._core.cell.slices_by_rank):
            if is_explained or self._loss is not None:
                self._batch = (self._steps, checksum(self._uploads), None if is_explained else self._loss)
        self._uploads, self._loss = [], None
        self._has_loader = self._has_noise = self._has_drawn = False

    def after_sync(self) -> None:
        """Sends the samples that are due. It runs on the core's thread, once all that it has traced is sent."""
        if self.watches_batches:
            self._device_state = self._core.runtime.random_state()
        if self._batch:
            (step, data, loss), self._batch = self._batch, None
            self._core.emit(e.BatchSampled(step, data, None if loss is None else loss.detach().cpu().item()))
        while self._due:
            if optimizer := self._due.pop()():
                self._sample(optimizer, is_last=False)

    def close(self) -> None:
        for optimizer in list(self._optimizers):
            self._sample(optimizer, is_last=True)

    def _sample(self, optimizer: Any, *, is_last: bool) -> None:
        known = self._optimizers[optimizer]
        chosen = known.sampled
        # Only core 0 may have loaded its best weights since.
        if not chosen or [weight._version for weight in chosen] != known.versions:
            return
        if not known.is_reduced and self._core.cell.identifiers & _OWN_REDUCTIONS:
            if self._largest_reduced >= max(map(torch.numel, chosen)) or not (is_last or known.steps >= _LONGEST_GAP):
                return
        flat = [weight.detach().cpu().flatten().double() for weight in chosen]
        values = tuple(tuple(own[:: max(1, len(own) // _VALUES_OF_A_WEIGHT)].tolist()) for own in flat)
        self._core.emit(
            e.WeightsSampled(known.number, known.steps, values, known.is_reduced, self._core.slot[c.RERUNS])
        )


class Replicated(list[weakref.ref[Any]]):
    """Lists the models that `tpu.replicate` has made, in an order that is the same on all cores."""

    def __init__(self, _: Core) -> None:
        super().__init__()

    def ids(self) -> set[int]:
        """Returns the ids of the models' parameters."""
        return {id(weight) for reference in self for weight in parameters_of(reference())}


def _samplers(loader: Any) -> list[Any]:
    """Returns the samplers of a loader or its iterator."""
    holders = (loader, getattr(loader, "batch_sampler", None), getattr(loader, "_index_sampler", None))
    return [getattr(holder, "sampler", None) for holder in holders]


def _is_split(sampler: Any) -> bool:
    return isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1
