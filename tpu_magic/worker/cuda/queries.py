"""Answers the user's calls of `torch.cuda` for the TPU, which looks like one GPU.

A library gets torch's own answer: with CUDA available, it would load a CUDA kernel or pass over its TPU support.
"""

import contextlib
import functools
import sys
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.patching import CALLER, OPTIONAL, Feature, wrap
from tpu_magic.protocol.frames import is_users_code
from tpu_magic.tpus import figures_of
from tpu_magic.units import size
from tpu_magic.worker.core import current, local_cores
from tpu_magic.worker.training.seeding import device_state, seed_device, set_device_state

# Code asks for it to learn whether there is bfloat16.
_CAPABILITY = (8, 0)
_WITHOUT_EFFECT = """
    init empty_cache ipc_collect set_device set_stream reset_peak_memory_stats reset_max_memory_allocated
    reset_max_memory_cached reset_accumulated_memory_stats set_per_process_memory_fraction
    nvtx.range_push nvtx.range_pop nvtx.mark
""".split()
_USED_MEMORY = [f"{peak}memory_{kind}" for peak in ("", "max_") for kind in ("allocated", "reserved", "cached")]


def _synchronize() -> None:
    if (runtime := current().runtime).is_started():
        runtime.sync()
        runtime.wait()


def _name() -> str:
    layout = current().job.layout
    return "virtual TPU" if layout.virtual else f"TPU {layout.chip}"


def _memory() -> tuple[int, int]:
    """Returns the device's used and total bytes."""
    core = current()
    is_known = core.runtime.is_started() and not core.job.layout.virtual
    used, limit = core.runtime.device_memory(core.runtime.device_index()) if is_known else (0, 0)
    return used, limit or figures_of(core.job.layout.chip).memory


def _properties() -> SimpleNamespace:
    major, minor = _CAPABILITY
    return SimpleNamespace(name=_name(), total_memory=_memory()[1], major=major, minor=minor, multi_processor_count=1)


def _statistics() -> dict[str, int]:
    kinds = ("allocated", "reserved", "active")
    return {f"{kind}_bytes.all.{when}": _memory()[0] for kind in kinds for when in ("current", "peak")}


class _CudaStream(contextlib.nullcontext[None]):
    """Stands in for a CUDA stream. The TPU has one queue, so there is nothing to order."""

    def wait_stream(self, stream: Any) -> None: ...

    def wait_event(self, event: Any) -> None: ...

    def synchronize(self) -> None:
        _synchronize()


class _CudaEvent:
    """Stands in for a CUDA event. With `enable_timing`, recording it waits for the device."""

    def __init__(self, enable_timing: bool = False, *_: Any, **__: Any) -> None:
        self._is_timed, self._seconds = enable_timing, 0.0

    def record(self, stream: Any = None) -> None:
        if self._is_timed:
            _synchronize()
        self._seconds = time.perf_counter()

    def wait(self, stream: Any = None) -> None: ...

    def synchronize(self) -> None:
        _synchronize()

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: "_CudaEvent") -> float:
        return (end._seconds - self._seconds) * 1000


def _refuse_graphs(*_: Any, **__: Any) -> None:
    fix = "call the model directly. The TPU's compiler makes one program of each step by itself."
    raise RunError(finding("gpu-only", "CUDA graphs exist only on NVIDIA GPUs.", fix=fix))


# These ignore their arguments, which only say which GPU is meant.
_ANSWERS: dict[str, Callable[[], Any]] = {
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "is_bf16_supported": lambda: True,
    "device_count": lambda: 1,
    "current_device": lambda: 0,
    "get_device_name": _name,
    "get_device_capability": lambda: _CAPABILITY,
    "get_device_properties": _properties,
    "synchronize": _synchronize,
    "mem_get_info": lambda: (_memory()[1] - _memory()[0], _memory()[1]),
    "memory_stats": _statistics,
    "memory_summary": lambda: f"{_name()}: {size(_memory()[0])} of {size(_memory()[1])} in use",
    "get_rng_state": device_state,
    "get_rng_state_all": lambda: [device_state()],
    **dict.fromkeys(("current_stream", "default_stream", "stream", "Stream.__new__"), _CudaStream),
    "nvtx.range": contextlib.nullcontext,
    **dict.fromkeys(_USED_MEMORY, lambda: _memory()[0]),
    **dict.fromkeys(_WITHOUT_EFFECT, lambda: None),
}
_ACTIONS: dict[str, Callable[..., Any]] = {
    "manual_seed": seed_device,
    "manual_seed_all": seed_device,
    "set_rng_state": lambda new_state, device=None: set_device_state(new_state),
    "set_rng_state_all": lambda new_states: set_device_state(new_states[0]),
    "Event.__new__": lambda _, *args, **kwargs: _CudaEvent(*args, **kwargs),
    "CUDAGraph.__new__": _refuse_graphs,
    "make_graphed_callables": _refuse_graphs,
}
_OF_ANY_ACCELERATOR = ("is_available", "device_count", "synchronize", "empty_cache", *_USED_MEMORY)


def install() -> None:
    for name, answer in _ANSWERS.items():
        required_for = Feature.GPU_CODE if name == "is_available" else OPTIONAL
        wrap(f"torch.cuda:{name}", functools.partial(_for_the_user, _ignoring_arguments(answer)), required_for)
    for name, action in _ACTIONS.items():
        wrap(f"torch.cuda:{name}", functools.partial(_for_the_user, action), OPTIONAL)
    wrap("torch.cuda:device.__init__", functools.partial(_for_the_user, _select_nothing), OPTIONAL)
    if not hasattr(torch, "tpu"):  # TorchTPU is an accelerator that torch knows
        answers = {name: _ANSWERS[name] for name in _OF_ANY_ACCELERATOR}
        answers |= {"current_accelerator": lambda: torch.device("cuda"), "current_device_index": lambda: 0}
        for name, answer in answers.items():
            wrap(f"torch:accelerator.{name}", functools.partial(_for_the_user, _ignoring_arguments(answer)), OPTIONAL)


def _select_nothing(context: Any, device: Any) -> None:
    context.idx = context.prev_idx = -1


def _ignoring_arguments(answer: Callable[[], Any]) -> Callable[..., Any]:
    return lambda *_, **__: answer()


def _for_the_user(answer: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or not (local_cores() and is_users_code(sys._getframe(CALLER))):
        return original(*args, **kwargs)
    return answer(*args, **kwargs)
