"""Keeps the kernel from taking the chips. It patches torch_xla once the notebook imports it, never sooner."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any

import wrapt

from tpu_magic.backends.profile import refuse_the_chips
from tpu_magic.backends.xla.import_stubs import Placeholder
from tpu_magic.machine.processes import try_in_a_fork
from tpu_magic.patching import OPTIONAL, wrap

# The native calls behind everything in torch_xla's Python API that starts the runtime.
_STARTERS = """
    _xla_get_default_device _xla_set_default_device _xla_get_devices _xla_get_all_devices _xla_real_devices
    _xla_num_devices _xla_num_runtime_devices _xla_get_runtime_devices _xla_get_all_runtime_devices
    _xla_get_default_device_ordinal _xla_get_device_ordinal _xla_get_replication_devices_count
    _xla_get_process_index _xla_get_num_processes _xla_get_device_attributes _xla_get_all_device_attributes
    _xla_device_kind _xla_memory_info _xla_metrics_report _xla_wait_device_ops _xla_step_marker
    _xla_set_rng_seed _xla_get_rng_seed _xla_tensors_from_aten _init_computation_client
    _xla_num_global_devices _xla_get_platform_version _xla_get_replication_devices _xla_set_replication_devices
    _xla_sync_live_tensors _get_all_reduce_token _activate_preemption_sync_manager
""".split()
_SECONDS_TO_ANSWER = 5


def _names_the_device(value: Any) -> bool:
    return isinstance(value, str | sys.modules["torch"].device) and str(value).partition(":")[0] == "xla"


def _has_started(native: Any) -> bool:
    """Returns whether the runtime is up. It asks in a fork, since after a failed start torch_xla 2.8 would abort."""
    return try_in_a_fork(native._xla_runtime_is_initialized, _SECONDS_TO_ANSWER) == 0


class XlaGuard:
    """Implements `Guard` for torch_xla."""

    def __init__(self) -> None:
        self._armed = self._waiting = False
        self._undo = contextlib.ExitStack()
        self._kernels: Any = None
        # Once true, this process can only ever have XLA's CPU backend.
        self.pinned_to_cpu = False
        # A bare xmp.spawn forks, and its cores are welcome to the chips.
        os.register_at_fork(after_in_child=self.disarm)

    def arm(self) -> None:
        self._armed = True
        if not self._waiting:
            self._waiting = True
            wrapt.register_post_import_hook(self._patch, "torch_xla")

    def disarm(self) -> bool:
        """Removes the guard. Returns False if it has to stay, because the kernel's device would be the CPU."""
        if self.pinned_to_cpu:
            return False
        self._undo.close()
        if self._kernels:
            self._kernels._destroy()
            self._waiting = False
        self._armed, self._kernels = False, None
        return True

    def _patch(self, torch_xla: Any) -> None:
        torch, native = sys.modules["torch"], torch_xla._XLAC
        if not self._armed or isinstance(torch_xla, Placeholder) or _has_started(native):
            self._waiting = False
            return
        start = native._xla_get_devices
        # xp.Trace opens that scope and then starts the runtime. One left open aborts the thread that collects it.
        for name in (*_STARTERS, "profiler.scope_pusher"):
            self._undo.callback(wrap(f"torch_xla:_XLAC.{name}", refuse_the_chips, OPTIONAL))
        # These ask the runtime which device plain "xla" means, before any kernel is chosen.
        for name in ("Tensor.to", "tensor", "as_tensor"):
            self._undo.callback(wrap(f"torch:{name}", _unless_to_the_device, OPTIONAL))
        for name in ("tensor", "as_tensor"):
            torch.jit._builtins._register_builtin(getattr(torch, name), f"aten::{name}")
        self._undo.callback(
            wrap("torch.autograd:_engine_run_backward", functools.partial(self._on_the_cpu, start), OPTIONAL)
        )
        self._kernels = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about replacing a kernel
            for name in _operators_that_create_tensors(torch):
                self._kernels.impl(name, refuse_the_chips, "XLA")

    def _on_the_cpu(self, start: Callable[[], Any], backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Starts XLA on the CPU first, since autograd asks every backend for its devices, even for CPU tensors."""
        if not self.pinned_to_cpu:
            # Only for this moment, or `!python train.py` would inherit it.
            chosen = os.environ.get("PJRT_DEVICE", "TPU")
            os.environ["PJRT_DEVICE"] = "CPU"
            try:
                start()
            finally:
                os.environ["PJRT_DEVICE"] = chosen
            self.pinned_to_cpu = True
        return backward(*args, **kwargs)


def _unless_to_the_device(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if any(map(_names_the_device, (*args[1:], kwargs.get("device")))):
        refuse_the_chips()
    return original(*args, **kwargs)


def _operators_that_create_tensors(torch: Any) -> list[str]:
    names = [name for name in torch._C._dispatch_get_registrations_for_dispatch_key("XLA") if name.startswith("aten::")]
    schemas = {name: torch._C._get_schema(*name.partition(".")[::2]) for name in names}
    return [name for name, schema in schemas.items() if any(a.name == "device" for a in schema.arguments)]
