"""Cuts one core's share of a dataset or a stream into batches on the host. All cores get the same number.

It also tracks how far each `tpu.loader` has got, in a form that a checkpoint can restore.
"""

import copy
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from tpu_magic.transfer.to_cores.process_state import random_states, restore_random_states, seed_generators
from tpu_magic.worker.core import Core
from tpu_magic.worker.training.seeding import Seeds


@dataclass
class Position:
    """Says how far one loader has got."""

    # The pass that is under way or comes next, and the batches of it that were handed out.
    epoch: int = 0
    batches: int = 0
    # Set by a resume: the next pass continues after `batches`.
    resumed: bool = False
    # Also by a resume: the cell counts steps, so it does not expect the empty rest of a finished pass.
    skip_empty_rest: bool = False
    # The seed of the order. A resume brings its own, since the notebook may be seeded otherwise by then.
    seed: int | None = None
    # The pass before which that was set, and how often the cell had called `torch.manual_seed` by then.
    seeded_at: int = 0
    seeding: int = 0
    # The pass in which a checkpoint was last written, and its position.
    checkpointed: tuple[int, str] | None = None


def _numbers_in(position: Any) -> list[Any]:
    if isinstance(position, dict | list | tuple):
        items = position.values() if isinstance(position, dict) else position
        return [number for item in items for number in _numbers_in(item)]
    return [position] if type(position) is int else []


class Positions(dict[str, Position]):
    """Holds the positions of one core's loaders.

    A loader that is built anew for each epoch, or after the resume, finds its position here.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self._sites: dict[str, list[Any]] = {}
        # In that format, the order does not follow the notebook's seed.
        self.resumed_format_1 = False
        # Built and not yet through a pass, or in the middle of one.
        self.in_use: weakref.WeakSet[Any] = weakref.WeakSet()

    def as_saved(self, position: Any) -> dict[str, tuple[Any, ...]]:
        """Returns the positions for a checkpoint.

        After a pass's last batch, a cell whose position names that pass enters it again, to find it empty.
        """
        saved = {}
        for key, own in self.items():
            here = (own.epoch, repr(position))
            names_this_pass = own.epoch in _numbers_in(position) or own.checkpointed == here
            own.checkpointed = here if own.batches else None
            saved[key] = (own.epoch, own.batches, not names_this_pass, own.seed, own.seeded_at)
        return saved

    def resume(self, saved: dict[str, tuple[Any, ...]]) -> None:
        for key, (epoch, batches, skip_empty_rest, *seed) in saved.items():
            own = self.setdefault(key, Position())
            own.epoch, own.batches, own.resumed, own.skip_empty_rest = epoch, batches, batches > 0, skip_empty_rest
            own.seed, own.seeding = seed[0] if seed else None, self._core.state(Seeds).count
            own.seeded_at = seed[1] if len(seed) > 1 else 0
            self.resumed_format_1 = not seed

    def start_anew(self) -> None:
        for own in self.values():
            vars(own).update(vars(Position()))

    def origin(self, shape: str) -> str:
        # By order of appearance and not by line number, which an edit of the cell would change.
        sites, site = self._sites.setdefault(shape, []), self._core.caller()
        if site not in sites:
            sites.append(site)
        return f"{shape}#{sites.index(site)}"


@dataclass(frozen=True)
class DataSplit:
    """Says how samples are divided among the cores."""

    rank: int
    cores: int
    batch_size: int
    drop_last: bool
    # Batches in a pass, if that is not once through the data.
    steps: int | None

    @property
    def round(self) -> int:
        """Counts the samples of one step, on all cores together."""
        return self.cores * self.batch_size

    def batches(self, samples: int) -> int:
        return self.steps or (samples // self.round if self.drop_last else math.ceil(samples / self.round))

    def own(self, samples: list[Any]) -> list[Any]:
        """Returns this core's samples. Without `drop_last` the first few repeat, so that each core has as many."""
        count = len(samples) // self.round * self.round if self.drop_last else len(samples) + -len(samples) % self.cores
        return list(itertools.islice(itertools.cycle(samples), self.rank, count, self.cores))


class IndexedShare:
    """Loads one core's share of a dataset with a length and indexing."""

    is_one_cores_share = True

    def __init__(self, core: Core, dataset: Any, data_split: DataSplit, shuffle: bool, options: dict[str, Any]) -> None:
        self._core, self._data_split, self._shuffle, self.batch_size = core, data_split, shuffle, data_split.batch_size
        self._sampler = sampler = _undivided(options.pop("sampler", None))
        counted = dataset if sampler is None else sampler
        self.samples = len(counted) if isinstance(counted, Sized) else None
        if self.samples is None and not data_split.steps:
            raise TypeError("tpu.loader needs `steps=`, the batches in a pass, for a sampler that has no length.")
        generator = getattr(sampler, "generator", None)
        self._own_seed = generator.initial_seed() if isinstance(generator, torch.Generator) else None
        self._indexes: list[int] = []
        self._loader = DataLoader(dataset, data_split.batch_size, sampler=self._indexes, **options)

    def begin(self, position: Position) -> None:
        core, data_split = self._core, self._data_split
        if self._sampler is None:
            order = self._of_epoch(position)
        else:  # it may draw from any generator, so core 0 draws for all
            core.runtime.sync()
            order = core.swap("tpu.loader", self._of_epoch(position) if core.rank == 0 else None)[0]
        self._indexes[:] = data_split.own(order)[position.batches * data_split.batch_size :]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __len__(self) -> int:
        return self._data_split.batches(self.samples or 0)

    def _of_epoch(self, position: Position) -> list[int]:
        seed, epoch = position.seed or 0, position.epoch
        if not self._data_split.steps:
            return self._order(seed, epoch, None, position.seeded_at)
        # A pass goes on where the one before has stopped.
        wanted, order = self._data_split.steps * self._data_split.round, list[int]()
        lap, start = divmod(epoch * wanted, self.samples) if self.samples else (epoch, 0)
        while len(order) < start + wanted:
            order += self._order(seed, lap, start + wanted)
            lap += 1
        return order[start : start + wanted]

    def _order(self, seed: int, lap: int, most: int | None, seeded_at: int = 0) -> list[int]:
        sampler, count = self._sampler, self.samples or 0
        if sampler is None:
            generator = torch.Generator().manual_seed(seed + lap - seeded_at)
            return torch.randperm(count, generator=generator).tolist() if self._shuffle else list(range(count))
        if hasattr(sampler, "set_epoch"):
            sampler.set_epoch(lap)
        if self._own_seed is not None:
            sampler.generator.manual_seed((self._own_seed + lap) % 2**64)
        # From the seed alone, so that a resumed pass has the order that it began with.
        states = random_states()
        seed_generators(hash((seed, lap - seeded_at)) % 2**32)
        try:
            order = list(itertools.islice(sampler, most))
        finally:
            restore_random_states(states)
        if not order:
            raise ValueError("The sampler gave tpu.loader no index. An iterator can be read only once; pass a list.")
        return order


def _undivided(sampler: Any) -> Any:
    """Returns a sampler over all the data, since a DistributedSampler has taken a core's share already."""
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas > 1:
        sampler = copy.copy(sampler)
        sampler.num_samples = sampler.total_size = len(sampler.dataset)
        sampler.num_replicas, sampler.rank = 1, 0
    return sampler


class _Stream(IterableDataset):
    """Lets a DataLoader read any iterable."""

    def __init__(self, samples: Iterable[Any]) -> None:
        self._samples = samples

    def __iter__(self) -> Iterator[Any]:
        return iter(self._samples)


def _as_it_is(sample: Any) -> Any:
    return sample


class StreamShare:
    """Loads one core's share of a stream.

    Every core reads the whole stream and keeps its part, so all of them find its end at the same step.
    """

    is_one_cores_share = True

    def __init__(self, stream: Any, data_split: DataSplit, options: dict[str, Any]) -> None:
        self._stream, self._data_split, self.batch_size = stream, data_split, data_split.batch_size
        self._collate = options.pop("collate_fn", None) or default_collate
        source = stream if isinstance(stream, IterableDataset) else _Stream(stream)
        self._loader = DataLoader(source, None, collate_fn=_as_it_is, **options)
        try:
            self.samples: int | None = len(stream)
        except TypeError:
            self.samples = None
        self._epoch = self._skipped = 0
        # With `steps`: by the round at which it stands, the reader that the last whole pass has left.
        self._left: dict[int, Iterator[Any]] = {}

    def begin(self, position: Position) -> None:
        self._epoch, self._skipped = position.epoch, position.batches

    def __len__(self) -> int:
        if self.samples is None and not self._data_split.steps:
            raise TypeError("A loader of a stream has no length. Give tpu.loader `steps=`, the batches in a pass.")
        return self._data_split.batches(self.samples or 0)

    def _lap(self, number: int) -> Iterator[Any]:
        if hasattr(self._stream, "set_epoch"):
            self._stream.set_epoch(number)
        count = 0
        for sample in self._loader:
            count += 1
            yield sample
        if not count:
            raise ValueError("The stream gave tpu.loader no sample. A generator can be read only once.")

    def __iter__(self) -> Iterator[Any]:
        data_split, steps = self._data_split, self._data_split.steps or 0
        first, end = self._epoch * steps + self._skipped, (self._epoch + 1) * steps
        if (reader := self._left.pop(first, None)) is None:
            laps = itertools.count() if steps else [self._epoch]
            reader = itertools.islice(
                itertools.chain.from_iterable(map(self._lap, laps)), first * data_split.round, None
            )
        for _ in range(first, end) if steps else itertools.count():
            if not (own := data_split.own(list(itertools.islice(reader, data_split.round)))):
                return
            yield self._collate(own)
        self._left = {end: reader}
