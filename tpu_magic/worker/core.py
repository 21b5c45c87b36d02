"""The life of a core, and of the process that it runs in."""

from __future__ import annotations

import os
import random
from collections.abc import Callable

import numpy
import torch

from tpu_magic.host.processes import proportional_size
from tpu_magic.wire import board as b
from tpu_magic.worker.agent import publish_compiles
from tpu_magic.worker.output import redirect
from tpu_magic.worker.program import LoadedProgram, install_main
from tpu_magic.worker.seat import Seat, take_seats
from tpu_magic.worker.series import Series
from tpu_magic.xla import runtime
from tpu_magic.xla.advice import Advisor


def move_in(seats: list[Seat]) -> None:
    """From here on, this process speaks for these seats."""
    take_seats(seats, runtime.device_index)
    for seat in reversed(seats):
        seat.occupy()
    redirect(seats[0].streams)
    install_main()


def seed_host(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def live(seat: Seat, run: Callable[[], None], deliver: Callable[[], None]) -> None:
    if seat.job.seed is not None:
        seed_host(seat.job.seed)
    if seat.job.device_seed is not None and runtime.is_started():
        runtime.set_device_seed(seat.job.device_seed)
    # Starting together keeps one core from drawing random numbers while its sibling thread still seeds.
    if seat.exchange:
        seat.slot[b.WAIT] = b.IN_COLLECTIVE
        seat.exchange.barrier(seat.index, range(seat.exchange.cores))
        seat.slot[b.WAIT] = b.NOT_WAITING
    seat.enter(b.Stage.RUNNING)
    run()
    seat.enter(b.Stage.RETURNED)
    # On every core: the last step's collective is still pending, and core 0 cannot finish it alone.
    if runtime.is_started():
        runtime.finish()
    seat.state(Series).close()
    seat.state(Advisor).close()
    seat.scalars.publish()
    publish_compiles(seat)
    seat.emit("ram", size=proportional_size(os.getpid()))  # a short run ends before the kernel has looked
    deliver()
    seat.enter(b.Stage.DONE)


def run_program(seat: Seat) -> None:
    program = LoadedProgram(seat)
    live(seat, program.run, program.deliver)
