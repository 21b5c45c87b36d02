"""Wraps the device that computes on a core: TorchTPU's, or the CPU for virtual cores that lack the plug-in."""

import contextlib
import io
import warnings
from typing import Any

import torch

from tpu_magic.backends.torch_tpu.compiles import CompileCounts, Counts
from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import RunError
from tpu_magic.patching import OPTIONAL, Feature, substitute, wrap

_RANDOM_STATE = "torch_tpu_random"
_OF_OUR_VARIABLES = r"<TorchTpu/ApiStage/ExperimentalApi/> the TORCH_TPU_(SLICEBUILDER|TOPOLOGY|TIER[23])"


class HostDevice:
    """Computes on plain CPU tensors. Its random numbers are the host's, and it compiles nothing."""

    type = "cpu"

    def start(self) -> Any:
        return torch.device("cpu")

    def is_started(self) -> bool:
        return False

    def topology(self, count: int) -> str:
        return ""


class TpuDevice:
    """Wraps TorchTPU's device. Making one loads TorchTPU and starts no runtime; ask nothing until it has started.

    TorchTPU reads the rank's variables once, at the first call that needs one of them, and a fork inherits that.
    """

    type = "tpu"

    def __init__(self, *, is_plugin: bool) -> None:
        quiet = io.StringIO()
        with contextlib.redirect_stdout(quiet), contextlib.redirect_stderr(quiet):
            warnings.filterwarnings("ignore", "<TorchTpu/Performance/TcMalloc/")
            warnings.filterwarnings("ignore", _OF_OUR_VARIABLES)
            from torch_tpu import _loader
            from torch_tpu._internal import execution_mode
            from torch_tpu._internal.device import _device_ops_backend
            from torch_tpu._internal.utils import hardware

            if is_plugin:
                substitute(f"{hardware.__name__}:_scan_pci_tpus", lambda _: lambda: (1, {1: "1,1,1"}), Feature.TRAINING)
                wrap("torch:Tensor.pin_memory", lambda _, tensor, *__: tensor, OPTIONAL)  # it has no pinned memory
            _loader.load()
        self._native, self._hardware, self._is_plugin = _device_ops_backend, hardware, is_plugin
        self._modes, self._compiles = execution_mode, CompileCounts(_device_ops_backend)

    def _check_loaded(self) -> None:
        if not hasattr(torch, "tpu"):
            raise RunError(finding("no-tpu", "TorchTPU found no chip of a kind that it knows under /dev/vfio."))

    def topology(self, count: int) -> str:
        self._check_loaded()
        return "" if self._is_plugin or count == 1 else str(self._hardware.get_tpu_topology(count))

    def start(self) -> Any:
        self._check_loaded()
        first = torch.ones(1, device="tpu")
        first.cpu()
        return first.device

    def is_started(self) -> bool:
        return bool(self._native._is_initialized())

    def seed(self, seed: int) -> None:
        self._native.manual_seed(seed)

    def random_state(self) -> dict[str, Any]:
        return {_RANDOM_STATE: self._native.get_rng_state(-1).tolist()}

    def restore_random_state(self, saved: dict[str, Any]) -> None:
        if _RANDOM_STATE in saved:
            self._native.set_rng_state(torch.tensor(saved[_RANDOM_STATE], dtype=torch.uint8, device="cpu"), -1)

    def programs_run(self) -> int:
        return int(self._native._get_cache_requests())

    def programs_met(self) -> int:
        return int(self._native._get_cache_misses())

    def compiles(self) -> Counts:
        return self._compiles.read()

    def finish(self) -> None:
        """Waits for the device at the end of a cell, after which the count of compiles is exact."""
        torch.accelerator.synchronize()
        self._compiles.list_again()

    def is_fusing(self) -> bool:
        """Returns whether operations are held back until a value is needed."""
        return bool(self._modes.eager_mode == self._modes.EagerMode.DEFER_AND_FUSE)

    def memory(self) -> tuple[int, int]:
        free, total = torch.accelerator.get_memory_info()
        return total - free, total
