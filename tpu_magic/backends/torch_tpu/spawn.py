"""Starts the cores. TorchTPU has no spawn of its own: each rank is a fork of the job that learns its place."""

import contextlib
import os
import random
import shutil
import socket
import tempfile
import time
from collections.abc import Callable
from typing import Any

from tpu_magic.backends.torch_tpu.distributed import collectives, process_group
from tpu_magic.backends.torch_tpu.environment import pod_variables, rank_variables, slice_variables, variables_of_one
from tpu_magic.protocol import counters as c
from tpu_magic.worker.core import Core
from tpu_magic.worker.notebook_settings import share_cpu_threads
from tpu_magic.worker.process_exit import CoreProcess, begin_spawn, report_exits
from tpu_magic.worker.reporting.exceptions import reporting_failure
from tpu_magic.worker.reporting.heartbeat import count_compiles_from_here, start_heartbeat
from tpu_magic.worker.run_cell import take_over_process

_GLANCE = 0.005


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Ranks:
    """Starts the ranks of one job on this host. `topology` is the shape of their chips, if they are several."""

    def __init__(self, job_process: Core, topology: str) -> None:
        self._job_process, self._count = job_process, job_process.job.layout.host_cores
        if job_process.job.layout.cores == 1:
            self._variables = variables_of_one(job_process.job.layout.chip, _free_ports(2))
        elif pod := job_process.job.pod:
            self._variables = pod_variables(topology, pod, self._count)
        else:
            self._variables = slice_variables(topology, _free_ports(self._count + 1))
        # Not the TCP store, which makes reverse DNS look-ups.
        self._store = os.path.join(tempfile.mkdtemp(), "store")
        self._exchange = job_process.context.new_exchange() if job_process.job.layout.cores > 1 else None
        collectives.CallComparer.exchange = (
            job_process.context.new_exchange() if job_process.job.layout.virtual else None
        )
        # A fork reseeds Python's generator, though not NumPy's or torch's.
        self._random_state = random.getstate()

    def run(self, run: Callable[[Core], None]) -> None:
        slots = begin_spawn(self._job_process, self._count)
        processes = [CoreProcess(target=self._be_rank, args=(rank, run, slots)) for rank in range(self._count)]
        for process in processes:
            process.start()
        for process in processes:
            while process.exitcode is None:  # the heartbeat thread may have collected it a moment before
                process.join()
        report_exits()
        shutil.rmtree(os.path.dirname(self._store))
        self._job_process.enter(c.Stage.RUNNING)

    def _be_rank(self, index: int, run: Callable[[Core], None], slots: list[Any]) -> None:
        core = Core(self._job_process.context, index)
        with reporting_failure(core):
            take_over_process([core])
            start_heartbeat(core)
            random.setstate(self._random_state)
            core.rank, core.world_size, core.exchange = core.place, core.job.layout.cores, self._exchange
            self.join_the_others(core)
            count_compiles_from_here(core)
            core.enter(c.Stage.LOADING)
            run(core)
        # To a rank that still computes, this one's exit would be a broken connection, and hide the real fault.
        while any(slot[c.STAGE] != c.Stage.DONE for slot in slots):
            time.sleep(_GLANCE)
        if core.job.pod and self._exchange:
            self._exchange.barrier(core.place, range(core.world_size))

    def join_the_others(self, core: Core) -> None:
        """Sets the rank's variables, starts its runtime, which reads them, and then joins the process group."""
        job = core.job
        share_cpu_threads(job.map_slot[1] if job.map_slot else self._count)
        map_slot = job.map_slot[0] if job.map_slot and not job.layout.virtual else None
        own = {**self._variables, **rank_variables(core.rank, 0 if core.is_job_process else core.index, map_slot)}
        # The CPU plug-in can only be a world of one, so each of several virtual cores starts as a TPU of one chip does.
        starts_alone = job.layout.virtual and core.world_size > 1
        os.environ.update(variables_of_one("", _free_ports(2)) | rank_variables(0, 0, None) if starts_alone else own)
        device = core.runtime.device()
        os.environ.update(own)
        process_group.join(core, self._store, device.type)
