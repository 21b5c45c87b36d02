"""Refuses a label or an index that is out of range. PyTorch raises for one, and XLA computes with another value.

Most labels and token ids come straight from the host, and are checked there, at no cost to the device. For any other
tensor, the step's own graph also updates the extremes that its line has seen. These are read after the first syncs,
then ever more rarely, and at the end.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tpu_magic.backends.xla.native import native, unwatched
from tpu_magic.patching import OPTIONAL, wrap
from tpu_magic.protocol import counters as c
from tpu_magic.protocol.frames import Frame, is_library, is_ours, user_frame
from tpu_magic.worker.core import Core, current
from tpu_magic.worker.reporting.exceptions import found_late
from tpu_magic.worker.torch_patching.operators import is_computing, override

_LARGEST_COPY, _READ_EVERY, _MOST_LINES = 2**18, 256, 64
# A mix of two labels may exceed 1 by rounding.
_ROUNDING = 0.01
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
# By tensor on the device: its version, and its values as they were uploaded.
_host_copies = WeakIdKeyDictionary()


class Range(NamedTuple):
    """Says which values are allowed, and how to word one that is not."""

    low: float
    high: float
    message: str
    ignored: int | None = None

    def error(self, lowest: float, highest: float) -> Exception | None:
        if not (lowest < self.low or highest > self.high):
            return None
        kind = IndexError if isinstance(self.high, int) else RuntimeError
        return kind(self.message.format(value=highest if highest > self.high else lowest, size=self.high + 1))

    def without_ignored(self, values: Any) -> Any:
        return values if self.ignored is None else values.masked_fill(values == self.ignored, 0)


_LABEL = "Target {value} is out of bounds. The scores are for {size} classes, which are numbered from 0."
_TOKEN = "index out of range in self. The embedding has {size} rows, and got the index {value}."
_CLASS = "Class values must be from 0 and smaller than num_classes, which is {size}, and one is {value}."
_INDEX = "index {value} is out of bounds for a dimension with size {size}."
_SHARE = Range(-_ROUNDING, 1 + _ROUNDING, "all elements of target should be between 0 and 1, and one is {value:g}.")


def install() -> None:
    """Installs the checks. Call it after the repairs, so that they see the user's own tensors."""
    for name in ("nll_loss_forward", "nll_loss2d_forward"):
        override(name, _labels)
    override("embedding", _token_ids)
    override("one_hot", _classes)
    override("binary_cross_entropy", _shares)
    for name in "gather index_select scatter.src scatter.value scatter_.src scatter_.value".split():
        override(name, _indexes_along)
    override("index.Tensor", _indexes)
    wrap("torch_xla:_XLAC._xla_tensors_from_aten", _upload_several, OPTIONAL)
    wrap("torch_xla.core.xla_builder:create_placeholder_tensor", _trace_apart, OPTIONAL)


def note_upload(source: Any, moved: Any) -> None:
    if isinstance(source, torch.Tensor) and moved.dtype in _INTEGERS and 0 < source.numel() <= _LARGEST_COPY:
        if not moved.is_inference():
            _host_copies[moved] = moved._version, source.detach().to(moved.dtype, copy=True)


def _upload_several(upload: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    moved = upload(*args, **kwargs)
    for source, tensor in zip(args[0] if args else (), moved, strict=False):
        note_upload(source, tensor)
    return moved


def _trace_apart(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Pauses the checks while `scan` or the like traces a function, whose tensors no sync could compute."""
    current().state(RangeChecks).is_paused = True
    return create(*args, **kwargs)


def _labels(original: Callable[..., Any], scores: Any, labels: Any, *args: Any) -> Any:
    result = original(scores, labels, *args)
    _check(labels, Range(0, scores.shape[min(1, scores.dim() - 1)] - 1, _LABEL, ignored=args[2]))
    return result


def _token_ids(original: Callable[..., Any], weight: Any, ids: Any, *args: Any) -> Any:
    result = original(weight, ids, *args)
    _check(ids, Range(0, len(weight) - 1, _TOKEN))
    return result


def _classes(original: Callable[..., Any], labels: Any, count: int = -1) -> Any:
    if count > 0:
        _check(labels, Range(0, count - 1, _CLASS))
    return original(labels, count)


def _shares(original: Callable[..., Any], guesses: Any, targets: Any, *args: Any) -> Any:
    _check(targets, _SHARE)
    return original(guesses, targets, *args)


def _indexes_along(original: Callable[..., Any], x: Any, dim: int, indexes: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(x, dim, indexes, *args, **kwargs)
    if x.dim():
        _check(indexes, Range(0, x.shape[dim] - 1, _INDEX), is_any_index=True)
    return result


def _indexes(original: Callable[..., Any], x: Any, indexes: list[Any]) -> Any:
    result = original(x, indexes)
    for size, own in zip(x.shape, indexes, strict=False):
        if own is not None and own.dtype in (torch.bool, torch.uint8):  # a mask, which may cover several axes
            break
        if own is not None:
            _check(own, Range(-size, size - 1, _INDEX), is_any_index=True)
    return result


def _check(values: Any, allowed: Range, *, is_any_index: bool = False) -> None:
    """Raises now if the host has the values, and otherwise has the device look at them.

    A library computes many indexes that cannot be wrong, so with `is_any_index` the device checks only the user's.
    """
    if not is_computing(values) or not values.numel():
        return
    if (on_the_host := _host_copy(values)) is not None:
        lowest, highest = torch.aminmax(allowed.without_ignored(on_the_host))
        if error := allowed.error(lowest.item(), highest.item()):
            raise error
    elif not is_any_index or _is_called_by_the_user():
        core = current()
        core.fault_guard.call("checking the indexes", core.state(RangeChecks).add, values, allowed)


def _host_copy(values: Any) -> Any:
    if values.is_cpu:
        return values
    base = values._base
    whole = base if base is not None and base.numel() == values.numel() else values
    version, copy = _host_copies.get(whole, (None, None))
    return copy if copy is not None and version == whole._version else None


def _is_called_by_the_user() -> bool:
    frame = sys._getframe()
    while frame.f_back and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    return not is_library(frame.f_code.co_filename)


@dataclass
class _Extremes:
    """Holds, on the device, the negative of the lowest value that a line has seen, and the highest."""

    site: Frame | None
    synced: Any
    newest: Any
    is_for_training: bool


class RangeChecks:
    """Keeps the extremes of one core's indexes during one cell, and reads them now and then."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._lines: dict[tuple[Any, ...], _Extremes] = {}
        self._syncs, self._has_news = 0, False
        self._was_read_early = self.is_paused = False

    def add(self, values: Any, allowed: Range) -> None:
        if self.is_paused:
            return
        values = allowed.without_ignored(values.detach())
        values = values.float() if values.is_floating_point() else values.long()
        frame, is_for_training = user_frame(sys._getframe()), torch.is_grad_enabled()
        key = (allowed, values.dtype, is_for_training, frame and (frame.f_code, frame.f_lineno))
        if (line := self._lines.get(key)) is None:
            if len(self._lines) == _MOST_LINES:
                return
            # As data, so that the first step's graph is that of the later ones.
            (start,) = unwatched.upload([torch.zeros(2, dtype=values.dtype, device="cpu")], [str(values.device)])
            line = self._lines[key] = _Extremes(self._core.caller(), start, start, is_for_training)
        if self._was_read_early:
            self._was_read_early = False
            self.forget_pending(also_for_training=False)
        line.newest, self._has_news = torch.maximum(line.newest, torch.stack([-values.min(), values.max()])), True

    def note_early_read(self) -> None:
        """Notes a read with no sync. Inference that never syncs must not pile up a graph for the cell's end."""
        self._was_read_early = True

    def forget_pending(self, *, also_for_training: bool) -> None:
        for line in self._lines.values():
            if also_for_training or not line.is_for_training:
                line.newest = line.synced

    def after_sync(self) -> None:
        self._was_read_early = self.is_paused = False
        if self._has_news:
            self._has_news, self._syncs = False, self._syncs + 1
            for line in self._lines.values():
                line.synced = line.newest
            is_due = self._syncs.bit_count() == 1 or self._syncs % _READ_EVERY == 0
            if is_due and self._core.slot[c.STAGE] == c.Stage.RUNNING:
                self.read()

    def read(self) -> None:
        """Raises if any line has seen a value that is out of range."""
        lines = list(self._lines.items())
        found = native._xla_get_cpu_tensors([line.synced for _, line in lines]) if lines else []
        for ((allowed, *_), line), extremes in zip(lines, found, strict=True):
            if error := allowed.error(-extremes[0].item(), extremes[1].item()):
                self._lines = {}
                raise found_late(error, line.site)
