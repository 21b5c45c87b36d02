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

from tpu_magic.backends.torch_tpu import collectives, group
from tpu_magic.backends.torch_tpu.environment import pod_variables, rank_variables, slice_variables, variables_of_one
from tpu_magic.protocol import board as b
from tpu_magic.worker.agent import count_compiles_from_here, start_agent
from tpu_magic.worker.core import take_over_process
from tpu_magic.worker.core_processes import CoreProcess, begin_spawn, report_exits
from tpu_magic.worker.cpu_threads import share_cpu_threads
from tpu_magic.worker.failure import reporting_failure
from tpu_magic.worker.seat import Seat

_GLANCE = 0.005


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Ranks:
    """Those of one job. `topology` is the shape of their chips, if they are several."""

    def __init__(self, body: Seat, topology: str) -> None:
        self._body, self._count = body, body.job.layout.host_cores
        if body.job.layout.cores == 1:
            self._variables = variables_of_one(body.job.layout.chip, _free_ports(2))
        elif pod := body.job.pod:
            self._variables = pod_variables(topology, pod, self._count)
        else:
            self._variables = slice_variables(topology, _free_ports(self._count + 1))
        # Not the TCP store, which makes reverse DNS look-ups.
        self._store = os.path.join(tempfile.mkdtemp(), "store")
        self._exchange = body.shared.new_exchange() if body.job.layout.cores > 1 else None
        collectives.Gate.exchange = body.shared.new_exchange() if body.job.layout.virtual else None
        # A fork reseeds Python's generator, though not NumPy's or torch's.
        self._random_state = random.getstate()

    def run(self, run: Callable[[Seat], None]) -> None:
        slots = begin_spawn(self._body, self._count)
        processes = [CoreProcess(target=self._be_rank, args=(rank, run, slots)) for rank in range(self._count)]
        for process in processes:
            process.start()
        for process in processes:
            while process.exitcode is None:  # the agent's thread may have collected it a moment before
                process.join()
        report_exits()
        shutil.rmtree(os.path.dirname(self._store))
        self._body.enter(b.Stage.RUNNING)

    def _be_rank(self, index: int, run: Callable[[Seat], None], slots: list[Any]) -> None:
        seat = Seat(self._body.shared, index)
        with reporting_failure(seat):
            take_over_process([seat])
            start_agent(seat)
            random.setstate(self._random_state)
            seat.rank, seat.world_size, seat.exchange = seat.place, seat.job.layout.cores, self._exchange
            self.join_the_others(seat)
            count_compiles_from_here(seat)
            seat.enter(b.Stage.LOADING)
            run(seat)
        # To a rank that still computes, this one's exit would be a broken connection, and hide the real fault.
        while any(slot[b.STAGE] != b.Stage.DONE for slot in slots):
            time.sleep(_GLANCE)
        if seat.job.pod and self._exchange:
            self._exchange.barrier(seat.place, range(seat.world_size))

    def join_the_others(self, seat: Seat) -> None:
        """TorchTPU reads the variables as its runtime starts, so the order is: variables, runtime, process group."""
        job = seat.job
        share_cpu_threads(job.lane[1] if job.lane else self._count)
        lane = job.lane[0] if job.lane and not job.layout.virtual else None
        own = {**self._variables, **rank_variables(seat.rank, 0 if seat.is_body else seat.index, lane)}
        # The CPU plug-in can only be a world of one, so each of several virtual cores starts as a TPU of one chip does.
        starts_alone = job.layout.virtual and seat.world_size > 1
        os.environ.update(variables_of_one("", _free_ports(2)) | rank_variables(0, 0, None) if starts_alone else own)
        device = seat.runtime.device()
        os.environ.update(own)
        group.join(seat, self._store, device.type)
