"""The life of a core, and of the process that it runs in."""

import os
import random
from collections.abc import Callable

import numpy
import torch

from tpu_magic.machine.processes import proportional_size
from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.worker.agent import publish_compiles
from tpu_magic.worker.output import redirect
from tpu_magic.worker.program import LoadedProgram, install_main
from tpu_magic.worker.seat import Seat, take_seats
from tpu_magic.worker.series import Series


def take_over_process(seats: list[Seat]) -> None:
    """From here on, this process speaks for these seats."""
    take_seats(seats)
    for seat in reversed(seats):
        seat.occupy()
    redirect(seats[0].streams)
    install_main()


def _seed_generators(seed: int) -> None:
    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def run_user_code(seat: Seat, run: Callable[[], None], deliver: Callable[[], None]) -> None:
    if seat.cell.seed is not None:
        _seed_generators(seat.cell.seed)
    if seat.cell.device_seed is not None and seat.runtime.is_started():
        seat.runtime.set_device_seed(seat.cell.device_seed)
    # Starting together keeps one core from drawing random numbers while its sibling thread still seeds.
    if seat.exchange:
        seat.slot[b.WAIT] = b.IN_COLLECTIVE
        seat.exchange.barrier(seat.index, range(seat.exchange.cores))
        seat.slot[b.WAIT] = b.NOT_WAITING
    seat.enter(b.Stage.RUNNING)
    run()
    seat.enter(b.Stage.RETURNED)
    # On every core: the last step's collective is still pending, and core 0 cannot finish it alone.
    seat.runtime.finish(seat)
    seat.state(Series).close()
    seat.scalars.publish()
    publish_compiles(seat)
    seat.emit(e.RamUsed(proportional_size(os.getpid())))
    deliver()
    seat.enter(b.Stage.DONE)


def run_cells(seat: Seat) -> None:
    while True:
        seat.enter(b.Stage.LOADING)
        program = LoadedProgram(seat)
        run_user_code(seat, program.run, program.deliver)
        if seat.cell.is_last:
            return
        seat.emit(e.CellEnded())
        seat.cell, seat.inputs = seat.shared.receive_cell()
