"""Virtual cores: makes the real xmp.spawn start P processes of T threads on the CPU. Not loaded on a TPU."""

import os

import torch
from torch_xla.experimental import plugins

from tpu_magic.backends.xla import virtual_collectives
from tpu_magic.patching import wrap
from tpu_magic.protocol.job import Layout


class _VirtualChips(plugins.DevicePlugin):
    """Tells torch_xla that the CPU is so many chips."""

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
            wrap(f"torch_xla:_XLAC.{name}", lambda ordinal, *args: local_rank * layout.threads + ordinal(*args))
        wrap("torch_xla:_XLAC._xla_get_process_index", lambda _: local_rank)
        wrap("torch_xla:_XLAC._xla_get_num_processes", lambda _: layout.processes)
        for name in ("global_device_count", "global_runtime_device_count"):
            wrap(f"torch_xla.runtime:{name}", lambda _: layout.cores)
        virtual_collectives.install()


def plug_in(layout: Layout) -> None:
    plugins.register_plugin("CPU", _VirtualChips(layout))
    # torch_xla ignores plugins for the CPU.
    wrap("torch_xla.experimental.plugins:using_dynamic_plugins", lambda _: True)
