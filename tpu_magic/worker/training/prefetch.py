"""Loads a DataLoader's next batch while the cell waits for the device, without changing what that batch is.

A loader with workers does this by itself, and a loop that reads no value runs ahead of its device. This is for the
commonest loop: no workers, and `loss.item()` at every step. The batch is loaded on the cell's own thread, since
another would draw random numbers at random moments, and all random generators are put back afterwards. It is used only
if neither they nor the dataset's settings have changed by the time that the loop asks for it.
Otherwise it is loaded again, and that pass loads nothing more ahead.
"""

import random
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch.utils.data import BatchSampler, RandomSampler, SequentialSampler, SubsetRandomSampler, WeightedRandomSampler

from tpu_magic.patching import OPTIONAL, wrap
from tpu_magic.protocol import counters as c
from tpu_magic.transfer.models import ATOMS
from tpu_magic.transfer.places import LONGEST, places_in
from tpu_magic.transfer.to_notebook.update_in_place import is_frame
from tpu_magic.worker.checks.checksums import checksum
from tpu_magic.worker.core import Core, current
from tpu_magic.worker.reporting.step_hooks import fetch_batch
from tpu_magic.worker.training.seeding import host_states, set_host_states

_MOST_PLACES = 2_000
_LARGEST_COMPARED = 2**20
_NOT_LOADED = object()


def install() -> None:
    wrap("torch.utils.data.dataloader:_SingleProcessDataLoaderIter._next_data", _next_data, OPTIONAL)


def _next_data(next_data: Callable[[Any], Any], batches: Any) -> Any:
    core = current()
    if not core.is_own_thread() or torch.utils.data.get_worker_info():
        return next_data(batches)
    return core.lasting_state(Prefetcher).next(batches, next_data)


def _has_a_fixed_order(batches: Any) -> bool:
    """Returns whether taking the next indexes draws nothing: these samplers draw the whole order at the first batch."""
    if type(batches._index_sampler) is not BatchSampler or batches._pin_memory:
        return False
    sampler = batches._index_sampler.sampler
    if type(sampler) is RandomSampler:
        return not sampler.replacement and sampler._num_samples is None
    return type(sampler) in (SequentialSampler, SubsetRandomSampler, WeightedRandomSampler)


def _generator_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]] | None:
    """Returns the functions that get and set the state of a dataset's own generator, or None for other values."""
    kind = type(value)
    if kind is random.Random:
        return value.getstate, value.setstate
    if kind is numpy.random.RandomState:
        return value.get_state, value.set_state
    if kind is numpy.random.Generator:
        return lambda: value.bit_generator.state, lambda state: setattr(value.bit_generator, "state", state)
    return (value.get_state, value.set_state) if kind is torch._C.Generator else None


def _may_change_unseen(value: Any) -> bool:
    """Returns whether comparing the value at every step would cost more than loading ahead saves."""
    if isinstance(value, numpy.ndarray):
        return type(value) is not numpy.ndarray or value.nbytes > _LARGEST_COMPARED
    return is_frame(value) or (isinstance(value, list | dict | set) and len(value) > LONGEST)


def _stamp(value: Any) -> Any:
    """Returns something that differs once the value has changed."""
    kind = type(value)
    if kind in ATOMS:
        return [value]  # a list compares by identity first, which a NaN needs
    if kind is torch.Tensor:
        return id(value), 0 if value.is_inference() else value._version
    if kind is numpy.ndarray and value.nbytes <= _LARGEST_COMPARED:
        return id(value), zlib.crc32(value.tobytes())
    if kind in (list, tuple) and len(value) <= _MOST_PLACES:
        return id(value), [*map(id, value)]
    if kind in (list, dict, set):
        return id(value), len(value)
    return id(value), len(object.__getattribute__(value, "__dict__")) if kind.__dictoffset__ else 0


@dataclass
class _State:
    """Holds all that loading a batch may depend on."""

    settings: list[Any]
    host: tuple[Any, ...]
    generators: list[Any]

    def is_like(self, other: "_State") -> bool:
        own, others = ([checksum(state) for state in each.generators] for each in (self, other))
        return self.settings == other.settings and self.host == other.host and own == others


class _PrefetchedPass:
    """Loads ahead for one iterator of a DataLoader."""

    def __init__(self, core: Core, batches: Any) -> None:
        self._core, self._fetcher = core, batches._dataset_fetcher
        roots = [self._fetcher.dataset, self._fetcher.collate_fn]
        found = list(places_in(roots, lambda _: True, _MOST_PLACES, with_globals=True))
        self._roots, self._places = roots, [place for place, _ in found]
        self._generators = list(filter(None, (_generator_access(value) for _, value in found)))
        self.is_safe = len(found) < _MOST_PLACES and not any(map(_may_change_unseen, self._values()))
        # Whether the loop has once left everything as it was, from its read to its next batch.
        self._is_proven = False
        self._at_the_read: _State | None = None
        # The indexes that were taken ahead, their batch, and the state after loading it.
        self._ahead: tuple[Any, Any, _State] | None = None

    def _values(self) -> list[Any]:
        return [*self._roots, *(place.get() for place in self._places)]

    def _state(self) -> _State:
        settings = [self._core.runtime.random_state(), *map(_stamp, self._values())]
        return _State(settings, host_states(), [get() for get, _ in self._generators])

    def _restore(self, state: _State) -> None:
        set_host_states(state.host)
        for (_, put), own in zip(self._generators, state.generators, strict=True):
            put(own)

    def load_ahead(self, batches: Any) -> None:
        # Taking the last indexes ends the sampler, which draws once more.
        if not self.is_safe or self._at_the_read or batches._num_yielded + 2 > len(batches):
            return
        self._at_the_read = before = self._state()
        if self._is_proven:
            indexes, batch = batches._next_index(), _NOT_LOADED
            self._ahead = indexes, batch, before
            try:
                batch = fetch_batch(self._core, self._fetcher.fetch, indexes)
                self._ahead = indexes, batch, self._state()
            except Exception:  # it comes again in its proper place
                self.is_safe = False
            finally:
                self._restore(before)

    def next(self, load: Callable[[], Any]) -> Any:
        at_the_read, ahead, self._at_the_read, self._ahead = self._at_the_read, self._ahead, None, None
        if at_the_read is None:
            return load()
        before = self._state()
        self.is_safe &= before.is_like(at_the_read)
        if ahead:
            indexes, batch, after = ahead
            if not self.is_safe or batch is _NOT_LOADED:
                return self._fetcher.fetch(indexes)
            self._restore(after)
            return batch
        batch = load()
        # A dataset that changes itself as it is read cannot load a batch twice.
        self._is_proven = self.is_safe = self.is_safe and self._state().settings == before.settings
        return batch


class Prefetcher:
    """Loads ahead for whichever iterator has yielded the last batch."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._passes: weakref.WeakKeyDictionary[Any, _PrefetchedPass | None] = weakref.WeakKeyDictionary()
        self._last: Callable[[], Any] = lambda: None

    def next(self, batches: Any, next_data: Callable[[Any], Any]) -> Any:
        this_pass = self._passes.get(batches)
        batch = this_pass.next(lambda: next_data(batches)) if this_pass else next_data(batches)
        self._last = weakref.ref(batches)
        return batch

    def load_ahead(self) -> None:
        if (batches := self._last()) is None or self._core.slot[c.WAIT] == c.FOR_DATA or self._core.slot[c.PAUSED]:
            return
        if batches not in self._passes:
            self._passes[batches] = self._core.fault_guard.call("loading ahead", self._follow, batches)
        if this_pass := self._passes[batches]:
            this_pass.load_ahead(batches)

    def _follow(self, batches: Any) -> _PrefetchedPass | None:
        return _PrefetchedPass(self._core, batches) if _has_a_fixed_order(batches) else None
