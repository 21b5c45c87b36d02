"""One core's share of a dataset or a stream, as batches on the host. All cores get the same number."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, default_collate

from tpu_magic.transfer.ambient import random_states, restore_random_states, seed_generators
from tpu_magic.worker.positions import Position
from tpu_magic.worker.seat import Seat


@dataclass(frozen=True)
class Dealing:
    """How samples are dealt out to the cores."""

    rank: int
    cores: int
    batch_size: int
    drop_last: bool
    # Batches in a pass, if that is not once through the data.
    steps: int | None

    @property
    def round(self) -> int:
        """The samples of one step, on all cores together."""
        return self.cores * self.batch_size

    def batches(self, samples: int) -> int:
        return self.steps or (samples // self.round if self.drop_last else math.ceil(samples / self.round))

    def own(self, samples: list[Any]) -> list[Any]:
        """The first few repeat, so that each core has as many."""
        count = len(samples) // self.round * self.round if self.drop_last else len(samples) + -len(samples) % self.cores
        return list(itertools.islice(itertools.cycle(samples), self.rank, count, self.cores))


class IndexedShare:
    """Of a dataset with a length and indexing."""

    is_one_cores_share = True

    def __init__(self, seat: Seat, dataset: Any, dealing: Dealing, shuffle: bool, options: dict[str, Any]) -> None:
        self._seat, self._dealing, self._shuffle, self.batch_size = seat, dealing, shuffle, dealing.batch_size
        self._sampler = sampler = _undivided(options.pop("sampler", None))
        counted = dataset if sampler is None else sampler
        self.samples = len(counted) if isinstance(counted, Sized) else None
        if self.samples is None and not dealing.steps:
            raise TypeError("tpu.loader needs `steps=`, the batches in a pass, for a sampler that has no length.")
        generator = getattr(sampler, "generator", None)
        self._own_seed = generator.initial_seed() if isinstance(generator, torch.Generator) else None
        self._indexes: list[int] = []
        self._loader = DataLoader(dataset, dealing.batch_size, sampler=self._indexes, **options)

    def begin(self, position: Position) -> None:
        seat, dealing = self._seat, self._dealing
        if self._sampler is None:
            order = self._of_epoch(position)
        else:  # it may draw from any generator, so core 0 draws for all
            seat.runtime.sync()
            order = seat.swap("tpu.loader", self._of_epoch(position) if seat.rank == 0 else None)[0]
        self._indexes[:] = dealing.own(order)[position.batches * dealing.batch_size :]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._loader)

    def __len__(self) -> int:
        return self._dealing.batches(self.samples or 0)

    def _of_epoch(self, position: Position) -> list[int]:
        seed, epoch = position.seed or 0, position.epoch
        if not self._dealing.steps:
            return self._order(seed, epoch, None, position.seeded_at)
        # A pass goes on where the one before has stopped.
        wanted, order = self._dealing.steps * self._dealing.round, list[int]()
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
    """A DistributedSampler has taken a core's share already."""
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
    """Every core reads the whole stream and keeps its part, so all of them find its end at the same step."""

    is_one_cores_share = True

    def __init__(self, stream: Any, dealing: Dealing, options: dict[str, Any]) -> None:
        self._stream, self._dealing, self.batch_size = stream, dealing, dealing.batch_size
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
        if self.samples is None and not self._dealing.steps:
            raise TypeError("A loader of a stream has no length. Give tpu.loader `steps=`, the batches in a pass.")
        return self._dealing.batches(self.samples or 0)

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
        dealing, steps = self._dealing, self._dealing.steps or 0
        first, end = self._epoch * steps + self._skipped, (self._epoch + 1) * steps
        if (reader := self._left.pop(first, None)) is None:
            laps = itertools.count() if steps else [self._epoch]
            reader = itertools.islice(itertools.chain.from_iterable(map(self._lap, laps)), first * dealing.round, None)
        for _ in range(first, end) if steps else itertools.count():
            if not (own := dealing.own(list(itertools.islice(reader, dealing.round)))):
                return
            yield self._collate(own)
        self._left = {end: reader}
