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
from tpu_magic.protocol import counters as c
from tpu_magic.transfer.to_cores.process_state import seed_generators
from tpu_magic.worker.core import Core, current, local_cores

# torch_xla's own, for a run that nobody has seeded.
_DEFAULT_SEED = 101


class Seeds:
    """Records what one core's cell has passed to `torch.manual_seed`."""

    def __init__(self, core: Core) -> None:
        self.last: int | None = None
        self.count = 0
        # The seed of the loader from which the core's thread is fetching a batch.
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


def seed_at_the_start(core: Core, job_process: Core | None = None) -> None:
    """Seeds a core before its code runs.

    `job_process` is the job process, if the cell has spawned this core, and may have set a seed before.
    """
    cell, kept_update = core.cell, core.cell.kept_update
    if job_process and (last := job_process.state(Seeds).last) is not None:
        core.state(Seeds).last, core.state(Seeds).count = last, 1
    elif (
        kept_update
        and not (kept_update.process_changes.is_reseeded or cell.seed is not None or cell.seeds_each_core)
        and not job_process
    ):
        return  # kept cores go on with their own random numbers
    host, device = cell.seed, cell.device_seed if core.state(Seeds).last is None else core.state(Seeds).last
    if cell.seeds_each_core and core.world_size > 1:
        # Without a seed, all cores have the notebook's random state, and so draw the same number here.
        host = _mixed(int(torch.randint(2**31, ())) if host is None else host, core.rank)
    if host is not None:
        seed_generators(host)
    if device is not None or core.world_size > 1:
        seed_device(_DEFAULT_SEED if device is None else device)


def seed_device(seed: int) -> None:
    core = current()
    if core.runtime.is_started() and not torch.utils.data.get_worker_info():
        core.runtime.set_device_seed(_mixed(int(seed), core.rank) if core.world_size > 1 else int(seed) % 2**63)


def device_state() -> Any:
    """Returns the device's random state as a tensor of bytes, like that of a GPU."""
    runtime = current().runtime
    state = repr(runtime.random_state() if runtime.is_started() else {})
    return torch.frombuffer(bytearray(state.encode()), dtype=torch.uint8)


def set_device_state(state: Any) -> None:
    """Restores what `device_state` has returned. A state from a real GPU means nothing here, and is passed over."""
    with contextlib.suppress(ValueError, SyntaxError):
        current().runtime.restore_random_state(ast.literal_eval(bytes(state.tolist()).decode()))


def _manual_seed(seed_the_host: Callable[[Any], Any], seed: Any) -> Any:
    generator = seed_the_host(seed)
    # A dataset may seed the host to give an image and its mask the same transform.
    if local_cores() and (core := current()).slot[c.WAIT] != c.FOR_DATA and core.is_own_thread():
        seeds = core.state(Seeds)
        seeds.last, seeds.count = int(seed) % 2**32, seeds.count + 1
        seed_device(seed)
    return generator


@contextlib.contextmanager
def _fork_rng(fork: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[None]:
    """Extends `fork_rng` to the device, so that a seed that is set inside the block ends with it."""
    if not (local_cores() and current().runtime.is_started() and kwargs.get("enabled", True)):
        with fork(*args, **kwargs):
            yield
        return
    core = current()
    seeds, state = core.state(Seeds), core.runtime.random_state()
    before = seeds.last, seeds.count
    try:
        with fork(*args, **kwargs):
            yield
    finally:
        if seeds.count != before[1]:
            seeds.last, seeds.count = before
            core.runtime.restore_random_state(state)


def host_states() -> tuple[Any, ...]:
    """Returns the host's random states, in a form that is quick to take and to compare."""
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
    if not local_cores() or (core := current()).world_size == 1 or not core.is_own_thread():
        return next_data(batches)
    seeds = core.state(Seeds)
    outer, seeds.of_the_loader = seeds.of_the_loader, getattr(batches, "_base_seed", 0)
    try:
        return next_data(batches)
    finally:
        seeds.of_the_loader = outer


def _fetch(fetch: Callable[[Any, Any], Any], fetcher: Any, indexes: Any) -> Any:
    """Lets the dataset draw this core's own random numbers.

    The sampler and streams do not, since the cores must agree on the order of the samples.
    """
    if not local_cores() or (core := current()).world_size == 1:
        return fetch(fetcher, indexes)
    seeds = core.state(Seeds)
    if torch.utils.data.get_worker_info():
        if not seeds.is_worker_seeded:
            seeds.is_worker_seeded = True
            seed_generators(_mixed(torch.initial_seed(), core.rank))
        return fetch(fetcher, indexes)
    if seeds.of_the_loader is None or not core.is_own_thread():
        return fetch(fetcher, indexes)
    with _set_aside:
        # From the batch's place alone, so that a resumed pass draws as an undisturbed one.
        seed_generators(_mixed(seeds.of_the_loader, core.rank, core.slot[c.BATCH], zlib.crc32(repr(indexes).encode())))
        before = host_states()
        batch = fetch(fetcher, indexes)
        seeds.has_drawn = host_states() != before
    return batch
