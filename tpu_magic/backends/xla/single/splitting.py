"""Marks batches as split over the chips. A mark only says where rows are computed, so a wrong one costs only time."""

import functools
import math
from typing import Any

import torch
import torch_xla.distributed.spmd as xs

from tpu_magic.backends.xla.native import native
from tpu_magic.protocol import counters as c
from tpu_magic.units import counted
from tpu_magic.worker.core import Core
from tpu_magic.worker.reporting.adaptations import note
from tpu_magic.worker.training.placement import batch_axis, tensors_in

_WHOLE = ("", "{replicated}", "{unknown}")


@functools.cache
def _sharding(chips: int, parts: int, rank: int, axis: int) -> Any:
    """Returns the sharding that cuts `axis` into `parts`. With fewer parts than chips, several compute each part."""
    mesh = xs.Mesh(list(range(chips)), (parts, chips // parts) if parts < chips else (chips,))
    return mesh.get_op_sharding(tuple(0 if at == axis else None for at in range(rank)))


def _is_data(tensor: Any) -> bool:
    """Returns whether it may be a batch. A vector of floats is one sample, and one of integers is a batch of ids."""
    is_plain = type(tensor) is torch.Tensor and tensor.is_xla and not (tensor.is_leaf and tensor.requires_grad)
    return is_plain and tensor.dim() >= (2 if tensor.is_floating_point() else 1)


class BatchSplitter:
    """Splits the batches of one cell over the chips, and tells the user if that did not work."""

    def __init__(self, core: Core) -> None:
        self._core, self._chips = core, core.job.layout.cores
        self._axes: dict[tuple[int, type], int] = {}
        self._has_split = False
        # Whether a batch has been trained on, and the rows of the largest such one.
        self._usual = (False, 0)
        # The rows and the batch axis of the latest batch.
        self._rows = self._batch_axis = 0
        self._steps_on_whole_batches = 0
        # True while a model moves, since a buffer may have as many rows as a batch.
        self.is_paused = False

    def _split(self, tensor: Any, axis: int) -> None:
        if self._chips == 1 or (rows := tensor.shape[axis]) < 2:
            return
        # The parts must be equal. Otherwise the partitioner aborts at any scatter with int64 indexes, such as an
        # embedding's gradient, and cannot split a merged batch and time axis.
        if (parts := math.gcd(rows, self._chips)) > 1 and native._get_xla_sharding_spec(tensor) in _WHOLE:
            native._xla_mark_sharding(tensor, _sharding(self._chips, parts, tensor.dim(), axis))
        self._has_split, self._rows, self._batch_axis = True, rows, axis
        self._usual = max(self._usual, (torch.is_grad_enabled(), rows))
        self._core.slot[c.SPLIT_ROWS] = self._usual[1]

    def uploaded(self, tensor: Any) -> None:
        """Splits a loader's batch at once, so that each chip is sent only its own rows."""
        if type(tensor) is torch.Tensor and tensor.dim() and len(tensor) == self._core.slot[c.BATCH_SIZE]:
            if self._core.slot[c.STAGE] == c.Stage.RUNNING and not self.is_paused:
                self._split(tensor, 0)

    def before_call(self, model: Any, inputs: Any) -> None:
        """Splits the inputs of the outermost model. Its first input says how many rows there are."""
        if self._chips > 1 and (tensors := list(filter(_is_data, tensors_in(inputs)))):
            axis = self._axis(model, tensors[0])
            for tensor in tensors:
                if tensor.dim() > axis and tensor.shape[axis] == tensors[0].shape[axis]:
                    self._split(tensor, axis)

    def before_sequence_layer(self, layer: Any, inputs: Any) -> None:
        """Splits the input of a time-first layer, since only the layer knows for certain where the batch is."""
        if not layer.batch_first and inputs and isinstance(inputs[0], torch.Tensor) and _is_data(inputs[0]):
            if inputs[0].dim() == 3:
                self._split(inputs[0], 1)

    def is_time_first(self, tensor: Any) -> bool:
        """Returns whether the tensor seems to have the shape [time, batch, features]."""
        if tensor.dim() != 3 or tensor.shape[1] != self._rows:
            return False
        return len(tensor) != self._rows or self._batch_axis == 1

    def _axis(self, model: Any, first: Any) -> int:
        if (key := (id(model), type(model))) not in self._axes:
            self._axes[key] = batch_axis(model, first, self._core.slot[c.BATCH_SIZE])
        return self._axes[key] if first.dim() > 1 else 0

    def after_step(self) -> None:
        self._steps_on_whole_batches += not self._has_split
        self._has_split = False
        if self._core.slot[c.STEPS] == 1 and (rows := self._usual[1]) % self._chips:
            self._core.notify(
                f"A batch of {rows} rows does not divide among {self._chips} chips, so it trains at the speed of "
                f"{counted(math.gcd(rows, self._chips), 'chip')}. Use a batch size that is a multiple of {self._chips}."
            )

    def close(self) -> None:
        steps, rows = self._core.slot[c.STEPS], self._usual[1]
        if self._chips > 1 and self._steps_on_whole_batches > steps * 0.9:
            self._core.notify(
                f"All {self._chips} chips did the same work, so this was no quicker than on one. To split the work, "
                "call a `torch.nn.Module` with a batch of several rows, or take the batches from a `DataLoader`."
            )
        elif rows and not rows % self._chips:
            note(f"each batch is split over {self._chips} chips")
