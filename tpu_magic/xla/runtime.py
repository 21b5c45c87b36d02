"""The narrow face of torch_xla that the rest of the worker uses."""

from __future__ import annotations

import contextlib
import os
import socket
import warnings
from typing import TYPE_CHECKING, Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.parallel_loader as parallel_loader
import torch_xla.runtime as xr

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.setup.choose import multi_host
from tpu_magic.wire.job import Job, Layout
from tpu_magic.worker.stacks import wait_for_sampler

if TYPE_CHECKING:
    from tpu_magic.worker.seat import Seat

native = torch_xla._XLAC
# Before the hooks replace it: our own flushes are no steps of the user's.
_step_marker = native._xla_step_marker


def is_started() -> bool:
    """Not while another thread may be starting it: 2.8 then waits for the start, holding the GIL that it needs."""
    return bool(native._xla_runtime_is_initialized())


def device() -> Any:
    return torch_xla.device()


def device_index() -> int:
    return int(device().index) if is_started() else 0


def configure(job: Job) -> None:
    """In the job's process, before anything can start the runtime."""
    if job.layout.virtual:
        os.environ["CPU_NUM_DEVICES"] = str(job.layout.cores if job.mode == "spmd" else 1)
    elif job.layout.cores > 1 and (pod := multi_host(_hosts())):
        raise RunError(pod)
    use_compile_cache(job, job.mode)
    if "MASTER_PORT" not in os.environ:  # the xla:// store's default port would clash with another kernel's
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", 0)) as probe:
            os.environ["MASTER_PORT"] = str(probe.getsockname()[1])


def _hosts() -> int:
    """Asks the metadata server, where no variable says. The runtime would only wait for the other hosts."""
    try:
        return int(torch_xla._internal.tpu.num_tpu_workers())
    except Exception:  # if the runtime needs the answer too, its own error says more
        return 1


def use_compile_cache(job: Job, process: str) -> None:
    """A folder for each process: XLA's writes are neither atomic nor locked. The user's own choice wins."""
    chosen = os.environ.get("XLA_PERSISTENT_CACHE_PATH", job.compile_cache)
    if job.compile_cache and chosen.startswith(job.compile_cache):
        xr.initialize_cache(os.path.join(job.compile_cache, process))


def start_spmd(seat: Seat) -> None:
    layout = seat.job.layout
    if not layout.virtual and layout.cores == 1:
        torch_xla._internal.tpu.configure_one_chip_topology()
    xr.use_spmd()
    # The cell's own call would now find the variable that ours has set, and warn about it.
    warnings.filterwarnings("ignore", "XLA_USE_SPMD is being deprecated")
    check_devices(layout, xr.global_runtime_device_count() if layout.cores > 1 else 1)


def check_devices(layout: Layout, count: int) -> None:
    found = native._xla_get_devices()[0].partition(":")[0]
    if not layout.virtual and found == "CPU":
        raise RunError(finding("no-tpu", "The run was meant for the TPU, but the runtime chose the CPU."))
    if count != layout.cores:
        code = "multi-host" if count > layout.cores else "topology-env"
        raise RunError(finding(code, f"Expected {layout}, but the runtime has {count}."))


def sync() -> None:
    torch_xla.sync()


def flush(on: Any) -> None:
    """Computes all that is pending in one graph, without running the user's step closures."""
    wait_for_sampler()
    _step_marker(str(on), [], wait=False, reset_scope=False)


def finish() -> None:
    torch_xla.sync()
    xm.wait_device_ops()


def set_device_seed(seed: int) -> None:
    xm.set_rng_state(seed)


def device_seed() -> int:
    return int(xm.get_rng_state())


def replicate(model: Any, world_size: int) -> Any:
    if not isinstance(model, torch.nn.Module):
        hint = "; call the class to build one" if isinstance(model, type) else ""
        raise TypeError(f"tpu.replicate takes a torch.nn.Module, not a {type(model).__name__}{hint}.")
    target = device()
    # Module.to makes new parameters, which unties tied weights and leaves an optimizer with the old ones.
    for parameter in model.parameters():
        if parameter.device != target and type(parameter) is torch.nn.Parameter:
            moved = torch.nn.Parameter(parameter.detach().to(target), parameter.requires_grad)
            vars(moved).update(vars(parameter))
            with contextlib.suppress(RuntimeError):  # something else holds it; Module.to moves it below
                torch.utils.swap_tensors(parameter, moved)
    model.to(target)
    if world_size > 1:
        xm.broadcast_master_param(model)
    return model


def prefetching(loader: Any) -> Any:
    return parallel_loader.MpDeviceLoader(loader, device())


def is_pending(tensor: Any) -> bool:
    return bool(native._check_tensor_need_materialization([tensor])[0])


def fetch_computed(values: list[Any]) -> list[float | None]:
    """Numbers as they are, and tensors in one transfer; None for one that would need a graph run."""
    tensors = [value for value in values if not isinstance(value, float) and not is_pending(value)]
    copies = native._xla_get_cpu_tensors(tensors) if tensors else []
    fetched = {id(tensor): float(copy.item()) for tensor, copy in zip(tensors, copies, strict=True)}
    return [value if isinstance(value, float) else fetched.get(id(value)) for value in values]


def counter(name: str) -> int:
    return int(native._xla_counter_value(name) or 0)


def fallback_counts() -> dict[str, int]:
    # That one is `.item()`.
    names = (name for name in native._xla_counter_names() if name != "aten::_local_scalar_dense")
    return {name: counter(name) for name in names if name.startswith("aten::")}


def started_compiles() -> int:
    return counter("UncachedCompile")


def finished_compiles() -> tuple[int, int]:
    """Their number, and their time in nanoseconds."""
    count, nanoseconds, *_ = metrics.metric_data("CompileTime") or (0, 0)
    return int(count), int(nanoseconds)


def cache_hits() -> int:
    return counter("PersistentCacheHit")


def device_memory(index: int) -> tuple[int, int]:
    """Bytes used and available; zeros where the runtime cannot say. It must be up."""
    if xr.is_spmd():
        return 0, 0
    memory = xm.get_memory_info(torch.device("xla", index))
    return int(memory["bytes_used"]), int(memory["bytes_limit"])
