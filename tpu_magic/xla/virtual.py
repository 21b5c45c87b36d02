"""Virtual cores: makes the real xmp.spawn start P processes of T threads on the CPU. Not loaded on a TPU."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch
import torch_xla.runtime as xr
from torch_xla.experimental import plugins

from tpu_magic.wire.job import Layout
from tpu_magic.xla import virtual_collectives
from tpu_magic.xla.runtime import native


class _VirtualChips(plugins.DevicePlugin):
    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self._layout = layout

    def physical_chip_count(self) -> int:
        return self._layout.processes

    def configure_single_process(self) -> None:
        pass

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        """In each process, before its runtime starts. That runtime will know only its own devices."""
        layout = self._layout
        os.environ["CPU_NUM_DEVICES"] = str(layout.threads)
        torch.set_num_threads(max(1, torch.get_num_threads() // layout.cores))
        for name in ("_xla_get_device_ordinal", "_xla_get_default_device_ordinal"):
            setattr(native, name, _shifted(getattr(native, name), local_rank * layout.threads))
        native._xla_get_process_index = lambda: local_rank
        native._xla_get_num_processes = lambda: layout.processes
        xr.global_device_count = xr.global_runtime_device_count = lambda: layout.cores
        virtual_collectives.install()


def _shifted(ordinal: Callable[..., int], first: int) -> Callable[..., int]:
    def shifted(*args: Any) -> int:
        return first + ordinal(*args)

    return shifted


def plug_in(layout: Layout) -> None:
    plugins.register_plugin("CPU", _VirtualChips(layout))
    # torch_xla ignores plugins for the CPU.
    plugins.using_dynamic_plugins = lambda: True
