"""Implements `Runtime` for an estimate, with the meta device in the TPU's place."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from tpu_magic.patching import OPTIONAL, substitute, wrap
from tpu_magic.protocol.job import Job, Layout
from tpu_magic.worker.core import Core, current
from tpu_magic.worker.estimate import autocast, batches, libraries, tracer
from tpu_magic.worker.estimate.guards import refuse_the_network
from tpu_magic.worker.estimate.scratch_files import redirect_writes
from tpu_magic.worker.estimate.tracer import META, Tracer
from tpu_magic.worker.training.device_loader import OnDevice
from tpu_magic.worker.training.placement import move_in_place


def _nothing(*_: Any, **__: Any) -> None:
    pass


def _zero(*_: Any, **__: Any) -> int:
    return 0


def _false(*_: Any) -> bool:
    return False


class TracingRuntime:
    """Runs no device, so most of what a core asks of its backend has nothing to do."""

    device_type, is_lazy = "meta", False
    configure = sync = wait = flush = restore_random_state = set_device_seed = staticmethod(_nothing)
    average_gradients = stop_prefetching = shard_planner = reshard = moved = staticmethod(_nothing)
    device_index = finished_graphs = busy_ns = started_compiles = staticmethod(_zero)
    is_pending = is_sharded = reads_in_the_background = staticmethod(_false)

    def install(self) -> None:
        for part in (autocast, batches, libraries, tracer):
            part.install()
        wrap("torch:Tensor.__format__", _format, OPTIONAL)
        # An estimate neither resumes nor saves, and has nothing to plot.
        for name, stand_in in {"epochs": _epochs, "checkpoint": _nothing, "resume": _zero, "log": _nothing}.items():
            substitute(f"tpu_magic.worker.api:Tpu.{name}", lambda _, own=stand_in: own, OPTIONAL)  # type: ignore[misc]

    def preload(self, layout: Layout) -> list[str]:
        return []

    def start_single(self, job_process: Core) -> None:
        job: Job = job_process.job
        assert job.tracing
        job_process.world_size = job.tracing.chips if job.tracing.is_per_core else 1
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        redirect_writes()
        if job.tracing.is_offline:
            refuse_the_network()
        job_process.state(Tracer).operations.__enter__()

    def uploaded(self, source: Any, tensor: Any) -> None:
        if not isinstance(source, torch.Tensor):  # `torch.tensor` drops the values before we see any operation
            with contextlib.suppress(TypeError, ValueError, RuntimeError), torch._C._DisableTorchDispatch():
                current().state(Tracer).operations.values.remember(tensor, torch.as_tensor(source, device="cpu"))

    def is_started(self) -> bool:
        return True

    def device(self) -> Any:
        return META

    def is_on_device(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.is_meta

    def finish(self, core: Core) -> None:
        core.state(Tracer).report()

    def random_state(self) -> dict[str, Any]:
        return {}

    def replicate(self, model: Any, world_size: int) -> Any:
        move_in_place(model, META)
        return model

    def gradient_norm(self, parameters: list[Any]) -> Any:
        return torch.ones((), device=META)

    def prefetching(self, loader: Any, input_sharding: Any = None) -> Any:
        return OnDevice(loader, META)

    def fetch_computed(self, core: Core, values: list[Any]) -> list[float | None]:
        return [None] * len(values)

    def finished_compiles(self) -> tuple[int, int, int]:
        return 0, 0, 0

    def device_memory(self, index: int) -> tuple[int, int]:
        return 0, 0


def _format(format: Callable[[Any, str], str], tensor: Any, style: str) -> str:
    return format(tensor.cpu() if tensor.is_meta and not tensor.dim() else tensor, style)


def _epochs(_: Any, count: int, /, **options: Any) -> Iterator[int]:
    for epoch in range(count):
        current().epochs = epoch, count, options.get("stop_after") is not None
        yield epoch
