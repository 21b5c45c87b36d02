"""Makes the real xmp.spawn start virtual cores, as processes and threads on the CPU. It is not loaded on a TPU."""

import os

from torch_xla.experimental import plugins

from tpu_magic.backends.xla.hooks.collectives import Executions
from tpu_magic.backends.xla.virtual import collectives, ffi
from tpu_magic.backends.xla.virtual.device import chip_of, go_lazy
from tpu_magic.patching import Feature, wrap
from tpu_magic.protocol.job import Job
from tpu_magic.worker.core import AnyExchange, current

_EAGER = (
    "Collectives were computed at once, since {}. So this rehearsal cannot show the hangs that come from a TPU's "
    "lazy ones, such as a value that is read or saved on one core alone, nor collectives inside a full graph."
)
# This runs in the launcher, so that no core has to search for it.
ffi.find_api()


class _VirtualChips(plugins.DevicePlugin):
    """Tells torch_xla that the CPU is so many chips."""

    def __init__(self, job: Job, exchange: AnyExchange) -> None:
        super().__init__()
        self._layout, self._host, self._exchange = job.layout, job.host, exchange

    def physical_chip_count(self) -> int:
        return self._layout.processes

    def configure_single_process(self) -> None:
        pass

    def configure_multiprocess(self, local_rank: int, local_world_size: int) -> None:
        """Sets up one process before its runtime starts. That runtime will know only its own devices."""
        layout = self._layout
        process, processes = self._host * layout.processes + local_rank, layout.processes * layout.hosts
        first = chip_of(process, processes) * layout.threads
        os.environ["CPU_NUM_DEVICES"] = str(layout.threads)
        # Local ordinals are in yet another order. Core 0 keeps its 0, and so is the one on which xm.save writes.
        os.environ["PJRT_LOCAL_PROCESS_RANK"] = str((local_rank + 1) % layout.processes)
        for name in ("_xla_get_device_ordinal", "_xla_get_default_device_ordinal"):
            wrap(f"torch_xla:_XLAC.{name}", lambda ordinal, *args: first + ordinal(*args), Feature.TRAINING)
        wrap("torch_xla:_XLAC._xla_get_process_index", lambda _: process, Feature.TRAINING)
        wrap("torch_xla:_XLAC._xla_get_num_processes", lambda _: processes, Feature.TRAINING)
        wrap("torch_xla.runtime:host_index", lambda _: self._host, Feature.TRAINING)
        for name in ("global_device_count", "global_runtime_device_count"):
            wrap(f"torch_xla.runtime:{name}", lambda _: layout.cores, Feature.TRAINING)
        _connect(self._exchange)


def _connect(exchange: AnyExchange) -> None:
    wants_eager = os.environ.get("TPU_MAGIC_COLLECTIVES", "").strip().lower() == "eager"
    Executions.are_lazy = not wants_eager and go_lazy(exchange)
    if not Executions.are_lazy:
        reason = "TPU_MAGIC_COLLECTIVES is `eager`" if wants_eager else "we know no other way for this torch_xla"
        current().notify(_EAGER.format(reason))
    collectives.install()


def plug_in(job: Job, exchange: AnyExchange) -> None:
    """Registers the virtual chips with torch_xla. `exchange` is for the devices alone."""
    plugins.register_plugin("CPU", _VirtualChips(job, exchange))
    # torch_xla ignores plugins for the CPU.
    wrap("torch_xla.experimental.plugins:using_dynamic_plugins", lambda _: True, Feature.TRAINING)
