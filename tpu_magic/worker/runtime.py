"""What the code on a core needs from a backend."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from tpu_magic.protocol.job import Job, Layout

if TYPE_CHECKING:
    from tpu_magic.worker.core import Core


class Runtime(Protocol):
    """One is made in the launcher, and every job and core has it by fork. Making it starts no device."""

    # That of its `torch.device`. Reading it starts nothing.
    device_type: str

    def install(self) -> None:
        """Puts in the hooks that count steps, syncs and collectives, and the adapters for frameworks."""

    def preload(self, layout: Layout) -> list[str]:
        """Modules that the launcher should import before it forks such a job."""

    def configure(self, job: Job) -> None:
        """In the job process, before anything can start the device."""

    def spawn_cores(self, job_process: Core, run: Callable[[Core], None]) -> None:
        """Returns once `run` has returned on every core."""

    def start_spmd(self, job_process: Core) -> None: ...

    def start_single(self, job_process: Core) -> None:
        """Starts the device in the job's own process, for code that was written for one GPU."""

    def uploaded(self, tensor: Any) -> None:
        """The user's code has just moved it from the host to the device."""

    def is_started(self) -> bool: ...

    def device(self) -> Any: ...

    def device_index(self) -> int:
        """Which of its process's cores the calling thread is."""

    def is_on_device(self, value: Any) -> bool: ...

    def is_pending(self, tensor: Any) -> bool:
        """Whether reading it would run a graph."""

    def revision(self, tensor: Any) -> object:
        """For one on the device: a value that differs once the tensor has changed. It runs no graph."""

    def sync(self) -> None: ...

    def wait(self) -> None:
        """Until the device has finished what it was sent."""

    def flush(self, device: Any) -> None:
        """Computes all that is pending in one graph, and is no step of the user's."""

    def finish(self, core: Core) -> None:
        """After a core's code: waits for the device, and gives the last warnings."""

    def random_state(self) -> dict[str, Any]:
        """The device's, as plain values under a key of this backend's own."""

    def restore_random_state(self, saved: dict[str, Any]) -> None:
        """It passes over another backend's."""

    def set_device_seed(self, seed: int) -> None: ...

    def replicate(self, model: Any, world_size: int) -> Any: ...

    def average_gradients(self, optimizer: Any, parameters: list[Any], *, for_clipping: bool) -> None:
        """Over the cores, where nothing else does."""

    def gradient_norm(self, parameters: list[Any]) -> Any:
        """Of the whole model, of which this core may have shards."""

    def prefetching(self, loader: Any, input_sharding: Any = None) -> Any:
        """Moves each batch to the device, and under SPMD shards it."""

    def stop_prefetching(self, batches: Any) -> None:
        """Takes an iterator over what `prefetching` has returned. It does not wait."""

    def fetch_computed(self, core: Core, values: list[Any]) -> list[float | None]:
        """Numbers as they are, and tensors in one transfer; None for one that is pending."""

    def reads_in_the_background(self) -> bool:
        """Whether another thread may fetch values at any moment, without changing which programs are compiled."""

    def freeze(self, tensor: Any) -> Any:
        """A computed tensor's present value, safe from changes in place until the next sync; or else the tensor."""

    def finished_graphs(self) -> int:
        """Of this process."""

    def started_compiles(self) -> int: ...

    def finished_compiles(self) -> tuple[int, int, int]:
        """Of this process: their number, their nanoseconds, and the cache's hits."""

    def device_memory(self, index: int) -> tuple[int, int]:
        """Bytes used and available; zeros where the runtime cannot say. It must be up."""

    def is_sharded(self, value: Any) -> bool:
        """Whether this core has only a part of the model or optimizer."""

    def shard_planner(self) -> Any:
        """For torch.distributed.checkpoint; None for its own."""

    def reshard(self, value: Any) -> None:
        """After a model or optimizer has loaded its state."""
