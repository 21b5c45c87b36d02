"""Gives each core its own random numbers on the device and in the dataset, and keeps the host's alike on all.

Dropout, noise and augmentation would otherwise be the same on every core. Splits and initial weights must be.
"""

import ast
import contextlib
import random
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

from tpu_magic.patching import OPTIONAL, Feature, wrap
from tpu_magic.protocol import board as b
from tpu_magic.transfer.ambient import seed_generators
from tpu_magic.worker.seat import Seat, current, seats

# torch_xla's own, for a run that nobody has seeded.
_DEFAULT_SEED = 101


class Seeds:
    """What one core's cell has given to `torch.manual_seed`."""

    def __init__(self, seat: Seat) -> None:
        self.last: int | None = None
        self.count = 0
        # That of the loader from which the core's thread is fetching a batch.
        self.of_the_loader: int | None = None
        # Whether the last such fetch drew a random number.
        self.has_drawn = False
        self.is_worker_seeded = False


def install() -> None:
    for module in ("torch", "torch.random"):
        wrap(f"{module}:manual_seed", _manual_seed, Feature.TRAINING)
    wrap("torch.random:fork_rng", _fork_rng, OPTIONAL)
    wrap("torch.utils.data.dataloader:_SingleProcessDataLoaderIter._next_data", _next_data, Feature.TRAINING)
    wrap("torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch", _fetch, Feature.TRAINING)


def _mixed(*numbers: int) -> int:
    return hash(numbers) % 2**32


def seed_at_the_start(seat: Seat, body: Seat | None = None) -> None:
    """`body` is the cell that has spawned this core, and may have set a seed before."""
    cell, sequel = seat.cell, seat.cell.sequel
    if body and (last := body.state(Seeds).last) is not None:
        seat.state(Seeds).last, seat.state(Seeds).count = last, 1
    elif sequel and not (sequel.surroundings.is_reseeded or cell.seed is not None or cell.seeds_each_core) and not body:
        return  # kept cores go on with their own random numbers
    host, device = cell.seed, cell.device_seed if seat.state(Seeds).last is None else seat.state(Seeds).last
    if cell.seeds_each_core and seat.world_size > 1:
        # Without a seed, all cores have the notebook's random state, and so draw the same number here.
        host = _mixed(int(torch.randint(2**31, ())) if host is None else host, seat.rank)
    if host is not None:
        seed_generators(host)
    if device is not None or seat.world_size > 1:
        seed_device(_DEFAULT_SEED if device is None else device)


def seed_device(seed: int) -> None:
    seat = current()
    if seat.runtime.is_started() and not torch.utils.data.get_worker_info():
        seat.runtime.set_device_seed(_mixed(int(seed), seat.rank) if seat.world_size > 1 else int(seed) % 2**63)


def device_state() -> Any:
    """As a tensor of bytes, like that of a GPU."""
    runtime = current().runtime
    state = repr(runtime.random_state() if runtime.is_started() else {})
    return torch.frombuffer(bytearray(state.encode()), dtype=torch.uint8)


def set_device_state(state: Any) -> None:
    """A state from a real GPU means nothing here, and is passed over."""
    with contextlib.suppress(ValueError, SyntaxError):
        current().runtime.restore_random_state(ast.literal_eval(bytes(state.tolist()).decode()))


def _manual_seed(seed_the_host: Callable[[Any], Any], seed: Any) -> Any:
    generator = seed_the_host(seed)
    # A dataset may seed the host to give an image and its mask the same transform.
    if seats() and (seat := current()).slot[b.WAIT] != b.FOR_DATA and seat.is_own_thread():
        seeds = seat.state(Seeds)
        seeds.last, seeds.count = int(seed) % 2**32, seeds.count + 1
        seed_device(seed)
    return generator


@contextlib.contextmanager
def _fork_rng(fork: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
    """A seed that is set inside the block ends with it."""
    if not (seats() and current().runtime.is_started() and kwargs.get("enabled", True)):
        with fork(*args, **kwargs):
            yield
        return
    seat = current()
    seeds, state = seat.state(Seeds), seat.runtime.random_state()
    before = seeds.last, seeds.count
    try:
        with fork(*args, **kwargs):
            yield
    finally:
        if seeds.count != before[1]:
            seeds.last, seeds.count = before
            seat.runtime.restore_random_state(state)


def host_states() -> tuple[Any, ...]:
    """In a form that is quick to take and to compare."""
    name, keys, *rest = numpy.random.get_state()
    return random.getstate(), (name, keys.tobytes(), *rest), torch.get_rng_state().numpy().tobytes()


def set_host_states(states: tuple[Any, ...]) -> None:
    of_python, (name, keys, *rest), of_torch = states
    random.setstate(of_python)
    numpy.random.set_state((name, numpy.frombuffer(keys, numpy.uint32), *rest))
    torch.set_rng_state(torch.frombuffer(bytearray(of_torch), dtype=torch.uint8))


class _SetAside:
    """Keeps the host's random state while datasets draw. Two cores of one process may fetch at the same time."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._states: tuple[Any, ...] = ()

    def __enter__(self) -> None:
        with self._lock:
            self._states = self._states if self._users else host_states()
            self._users += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                set_host_states(self._states)


_set_aside = _SetAside()


def _next_data(next_data: Callable[[Any], Any], batches: Any) -> Any:
    if not seats() or (seat := current()).world_size == 1 or not seat.is_own_thread():
        return next_data(batches)
    seeds = seat.state(Seeds)
    outer, seeds.of_the_loader = seeds.of_the_loader, getattr(batches, "_base_seed", 0)
    try:
        return next_data(batches)
    finally:
        seeds.of_the_loader = outer


def _fetch(fetch: Callable[[Any, Any], Any], fetcher: Any, indexes: Any) -> Any:
    """Not the sampler, nor a stream: the cores must agree on the order of the samples."""
    if not seats() or (seat := current()).world_size == 1:
        return fetch(fetcher, indexes)
    seeds = seat.state(Seeds)
    if torch.utils.data.get_worker_info():
        if not seeds.is_worker_seeded:
            seeds.is_worker_seeded = True
            seed_generators(_mixed(torch.initial_seed(), seat.rank))
        return fetch(fetcher, indexes)
    if seeds.of_the_loader is None or not seat.is_own_thread():
        return fetch(fetcher, indexes)
    with _set_aside:
        # From the batch's place alone, so that a resumed pass draws as an undisturbed one.
        seed_generators(_mixed(seeds.of_the_loader, seat.rank, seat.slot[b.BATCH], zlib.crc32(repr(indexes).encode())))
        before = host_states()
        batch = fetch(fetcher, indexes)
        seeds.has_drawn = host_states() != before
    return batch
