"""Gives the code on a core its access to TorchTPU. A read never runs an operation twice, so none is pending."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from tpu_magic.backends.torch_tpu import frameworks, hooks
from tpu_magic.backends.torch_tpu.compiles import use_compile_caches
from tpu_magic.backends.torch_tpu.device import HostDevice, TpuDevice
from tpu_magic.backends.torch_tpu.distributed import collectives, ddp, process_group
from tpu_magic.backends.torch_tpu.distributed.collectives import in_buckets
from tpu_magic.backends.torch_tpu.environment import DEVICE, ON_THE_HOST, pod_topology
from tpu_magic.backends.torch_tpu.hooks import WaitedForTheDevice
from tpu_magic.backends.torch_tpu.spawn import Ranks
from tpu_magic.diagnosis.catalogue import backend_mismatch, finding
from tpu_magic.errors import RunError
from tpu_magic.protocol.job import Job, Layout
from tpu_magic.transfer.models import is_torchs_shard, parameters_of
from tpu_magic.worker.checks.replicas import Replicas
from tpu_magic.worker.checks.training_warnings import StepAdvisor
from tpu_magic.worker.core import Core, current
from tpu_magic.worker.reporting.heartbeat import count_compiles_from_here
from tpu_magic.worker.reporting.step_hooks import outside_ddp
from tpu_magic.worker.training.device_loader import OnDevice
from tpu_magic.worker.training.placement import move_in_place


def _refuse_shards(what: str, parameters: list[Any], instead: str) -> None:
    if any(map(is_torchs_shard, parameters)):
        message = f"{what} cannot take a sharded model under torch_tpu: it would see only one core's part."
        fix = f"switch with `%tpu_setup --backend xla`, or {instead}"
        raise RunError(finding("backend-mismatch", message, fix=fix))


class TorchTpuRuntime:
    """Implements `Runtime` for TorchTPU."""

    is_lazy = False

    def __init__(self) -> None:
        kind = os.environ[DEVICE]
        self._chip = HostDevice() if kind == "host" else TpuDevice(is_plugin=kind == "plugin")
        self.device_type = self._chip.type
        self._device: Any = None
        self._starts_by_itself = False

    @property
    def _running(self) -> TpuDevice | None:
        """Returns the device once its runtime is up, and None before that or on plain CPU tensors."""
        is_up = self._device is not None or (self._starts_by_itself and self._chip.is_started())
        return self._chip if is_up and isinstance(self._chip, TpuDevice) else None

    def install(self) -> None:
        hooks.install(lambda: self._running.programs_met() if self._running else 0, self.finished_graphs)
        if hasattr(torch, "tpu"):
            hooks.install_for_the_device()
        for part in (process_group, collectives, ddp, frameworks):
            part.install()

    def preload(self, layout: Layout) -> list[str]:
        return []

    def configure(self, job: Job) -> None:
        self._starts_by_itself = job.mode == "once"
        if self._chip.type == "tpu":
            use_compile_caches(job)
        elif not job.map_slot:
            current().notify(ON_THE_HOST)

    def spawn_cores(self, job_process: Core, run: Callable[[Core], None]) -> None:
        layout, pod = job_process.job.layout, job_process.job.pod
        if pod:
            topology = "" if layout.virtual else pod_topology(pod.topology, layout.chip)
        else:
            topology = self._chip.topology(layout.cores)
        Ranks(job_process, os.environ.get("TORCH_TPU_TOPOLOGY") or topology).run(run)

    def start_spmd(self, job_process: Core) -> None:
        raise RunError(backend_mismatch("SPMD needs torch_xla", "torch_tpu"))

    def start_single(self, job_process: Core) -> None:
        Ranks(job_process, os.environ.get("TORCH_TPU_TOPOLOGY") or self._chip.topology(1)).join_the_others(job_process)
        count_compiles_from_here(job_process)

    def uploaded(self, source: Any, tensor: Any) -> None:
        pass

    def moved(self, weights: Any) -> None:
        pass

    def is_started(self) -> bool:
        return self._running is not None

    def device(self) -> Any:
        if self._device is None:
            self._device = self._chip.start()
        return self._device

    def device_index(self) -> int:
        return 0

    def is_on_device(self, value: Any) -> bool:
        return isinstance(value, torch.Tensor) and value.device.type == self._chip.type

    def is_pending(self, tensor: Any) -> bool:
        return False

    def revision(self, tensor: Any) -> object:
        return os.urandom(8)  # a change through `.data` leaves no trace

    def sync(self) -> None:
        pass

    def wait(self) -> None:
        torch.accelerator.synchronize()

    def flush(self, device: Any) -> None:
        pass

    def finish(self, core: Core) -> None:
        core.scalars.release()
        if self._running:
            self._running.finish()
        core.state(StepAdvisor).close()

    def random_state(self) -> dict[str, Any]:
        return self._running.random_state() if self._running else {}

    def restore_random_state(self, saved: dict[str, Any]) -> None:
        if self._running:
            self._running.restore_random_state(saved)

    def set_device_seed(self, seed: int) -> None:
        if self._running:
            self._running.seed(seed)

    def replicate(self, model: Any, world_size: int) -> Any:
        move_in_place(model, self.device())
        if world_size > 1:
            in_buckets([*model.parameters(), *model.buffers()], lambda flat: dist.broadcast(flat, 0))
        return model

    def average_gradients(self, optimizer: Any, parameters: list[Any], *, for_clipping: bool) -> None:
        if (cores := current().world_size) > 1:
            if for_clipping:
                _refuse_shards("tpu.step's `clip`", parameters, "clip with FSDP's own means before the step.")
            gradients = [parameter.grad for parameter in outside_ddp(parameters) if not is_torchs_shard(parameter)]
            in_buckets(gradients, lambda flat: dist.all_reduce(flat.div_(cores)))
            current().state(StepAdvisor).reductions += bool(gradients)
            current().state(Replicas).note_reduction(gradients, is_all_reduce=True)

    def gradient_norm(self, parameters: list[Any]) -> Any:
        return torch.nn.utils.get_total_norm([parameter.grad for parameter in parameters])

    def prefetching(self, loader: Any, input_sharding: Any = None) -> Any:
        if input_sharding is not None:
            raise RunError(backend_mismatch("`input_sharding` needs torch_xla", "torch_tpu"))
        return OnDevice(loader, self.device())

    def stop_prefetching(self, batches: Any) -> None:
        batches.close()

    def fetch_computed(self, core: Core, values: list[Any]) -> list[float | None]:
        return [value if isinstance(value, float) else float(value.detach().cpu().item()) for value in values]

    def reads_in_the_background(self) -> bool:
        return not (self._running and self._running.is_fusing())

    def freeze(self, tensor: Any) -> Any:
        return tensor.detach().clone()

    def finished_graphs(self) -> int:
        return self._running.programs_run() if self._running else 0

    def busy_ns(self, core: Core) -> int:
        return core.lasting_state(WaitedForTheDevice).nanoseconds

    def started_compiles(self) -> int:
        return self._running.compiles().started if self._running else 0

    def finished_compiles(self) -> tuple[int, int, int]:
        return self._running.compiles()[1:] if self._running else (0, 0, 0)

    def device_memory(self, index: int) -> tuple[int, int]:
        return self._running.memory() if self._running else (0, 0)

    def is_sharded(self, value: Any) -> bool:
        _refuse_shards("A checkpoint", parameters_of(value), "save it with `torch.distributed.checkpoint`.")
        return False

    def shard_planner(self) -> Any:
        return None

    def reshard(self, value: Any) -> None:
        pass
