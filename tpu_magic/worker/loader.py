"""`tpu.loader`: one core's share of a dataset, in an order that a checkpoint can restore."""

import functools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tpu_magic.protocol import board as b
from tpu_magic.worker.seat import Seat


@dataclass
class Position:
    """How far one loader has got."""

    # The pass that is under way or comes next, and the batches of it that were handed out.
    epoch: int = 0
    batches: int = 0
    # Set by a resume: the next pass continues after `batches`.
    resumed: bool = False
    # Also by a resume: the cell counts steps, so it does not expect the empty rest of a finished pass.
    skip_empty_rest: bool = False
    # Of the order. A resume brings its own, since the notebook may be seeded otherwise by then.
    seed: int | None = None
    # The pass in which a checkpoint was last written, and its position.
    checkpointed: tuple[int, str] | None = None


def _numbers_in(position: Any) -> list[Any]:
    if isinstance(position, dict | list | tuple):
        items = position.values() if isinstance(position, dict) else position
        return [number for item in items for number in _numbers_in(item)]
    return [position] if type(position) is int else []


class Positions(dict[str, Position]):
    """A loader that is built anew for each epoch, or after the resume, finds its position here."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._sites: dict[str, list[Any]] = {}
        # In that format, the order does not follow the notebook's seed.
        self.resumed_format_1 = False
        # Built and not yet through a pass, or in the middle of one.
        self.in_use: weakref.WeakSet[ShardedLoader] = weakref.WeakSet()

    def as_saved(self, position: Any) -> dict[str, tuple[Any, ...]]:
        """After a pass's last batch, a cell whose position names that pass enters it again, to find it empty."""
        saved = {}
        for key, own in self.items():
            here = (own.epoch, repr(position))
            names_this_pass = own.epoch in _numbers_in(position) or own.checkpointed == here
            own.checkpointed = here if own.batches else None
            saved[key] = (own.epoch, own.batches, not names_this_pass, own.seed)
        return saved

    def resume(self, saved: dict[str, tuple[Any, ...]]) -> None:
        for key, (epoch, batches, skip_empty_rest, *seed) in saved.items():
            own = self.setdefault(key, Position())
            own.epoch, own.batches, own.resumed, own.skip_empty_rest = epoch, batches, batches > 0, skip_empty_rest
            own.seed = seed[0] if seed else None
            self.resumed_format_1 = not seed

    def start_anew(self) -> None:
        for own in self.values():
            vars(own).update(vars(Position()))

    def origin(self, shape: str) -> str:
        # By order of appearance and not by line number, which an edit of the cell would change.
        sites, site = self._sites.setdefault(shape, []), self._seat.caller()
        if site not in sites:
            sites.append(site)
        return f"{shape}#{sites.index(site)}"


class _Share(DistributedSampler):
    """This core's samples, less those that a resumed pass has had."""

    skipped = 0

    def __iter__(self) -> Iterator[int]:
        return iter(list(super().__iter__())[self.skipped :])


class ShardedLoader:
    """What `tpu.loader` returns."""

    def __init__(self, seat: Seat, dataset: Any, batch_size: int, shuffle: bool, options: dict[str, Any]) -> None:
        if isinstance(dataset, IterableDataset | DataLoader) or not hasattr(dataset, "__len__"):
            raise TypeError(
                f"tpu.loader needs a dataset with a length and indexing, not a {type(dataset).__name__}: only "
                "then can all cores get the same number of batches. Wrap a DataLoader of your own in "
                "torch_xla.distributed.parallel_loader.MpDeviceLoader."
            )
        if taken := {"sampler", "batch_sampler"} & options.keys():
            raise TypeError(f"tpu.loader chooses each core's samples itself; leave out `{taken.pop()}`.")
        if type(batch_size) is not int or batch_size < 1:
            raise ValueError(f"tpu.loader needs the samples in one core's batch, such as 32, not {batch_size!r}.")
        self.dataset, self.batch_size = dataset, batch_size
        self._seat = seat
        own = options.pop("generator", None)
        self._given_seed = own.initial_seed() % 2**32 if own else seat.cell.seed
        drop_last = options.get("drop_last", False)
        self._share = _Share(dataset, seat.world_size, seat.rank, shuffle, 0, drop_last)
        # Its own generator: the prefetching thread would draw from the global one at a random moment.
        self._generator = torch.Generator()
        self._host = DataLoader(dataset, batch_size, sampler=self._share, generator=self._generator, **options)
        self._on_device = seat.runtime.prefetching(self._host)
        self._positions = seat.state(Positions)
        self._origin: str = self._positions.origin(f"{len(dataset)}/{batch_size}/{shuffle}")
        self._twins = weakref.WeakSet(other for other in self._positions.in_use if other._origin == self._origin)
        self._positions.in_use.add(self)

    @functools.cached_property
    def _position(self) -> Position:
        """Chosen at the first batch: by then a loader that this one replaces is gone, and a twin is not."""
        return self._positions.setdefault(f"{self._origin}.{len(self._twins)}", Position())

    def __len__(self) -> int:
        return len(self._host)

    def __iter__(self) -> Iterator[Any]:
        self._positions.in_use.add(self)
        try:
            yield from self._batches()
        finally:
            self._positions.in_use.discard(self)

    def _batches(self) -> Iterator[Any]:
        position = self._position
        if position.resumed:
            position.resumed = False
            rest_is_empty = position.batches >= len(self)
            yield from self._pass()
            if not (rest_is_empty and position.skip_empty_rest):
                return
        if position.batches:  # the last pass was left, and something still holds it
            position.epoch, position.batches = position.epoch + 1, 0
        yield from self._pass()

    def _pass(self) -> Iterator[Any]:
        position = self._position
        if position.seed is None or self._given_seed is not None:
            unseeded = 0 if self._positions.resumed_format_1 else self._seat.cell.notebook_seed or 0
            position.seed = unseeded if self._given_seed is None else self._given_seed
        self._share.seed = position.seed
        self._share.set_epoch(position.epoch)
        self._share.skipped = position.batches * self.batch_size
        self._generator.manual_seed(hash((position.seed, position.epoch, self._seat.rank)) % 2**32)
        batches = iter(self._on_device)
        self._seat.slot[b.BATCH] = position.batches
        epoch = position.epoch
        try:
            for batch in batches:
                position.batches += 1
                yield batch
        finally:  # after a `break` too, or a resume would go on with a pass that the cell had left
            if position.epoch == epoch:
                position.epoch, position.batches = epoch + 1, 0
