"""The life of a core, and of the process that it runs in."""

import os
from collections.abc import Callable

import torch

from tpu_magic.machine.processes import proportional_size
from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.transfer.ambient import seed_generators
from tpu_magic.worker.agent import publish_compiles
from tpu_magic.worker.background import Background
from tpu_magic.worker.debugger import Debugger
from tpu_magic.worker.missing_patches import check_imported_libraries
from tpu_magic.worker.orders import Orders
from tpu_magic.worker.output import redirect
from tpu_magic.worker.program import install_main
from tpu_magic.worker.seat import Seat, take_seats
from tpu_magic.worker.secrets import tell_secrets
from tpu_magic.worker.series import Series


def take_over_process(seats: list[Seat]) -> None:
    """From here on, this process speaks for these seats."""
    take_seats(seats)
    for seat in reversed(seats):
        seat.occupy()
    redirect(seats[0].streams)
    install_main()


def _seed(seat: Seat) -> None:
    sequel = seat.cell.sequel
    if sequel and not (sequel.surroundings.is_reseeded or seat.cell.seed is not None or seat.cell.seeds_each_core):
        return  # kept cores go on with their own random numbers
    host, device = seat.cell.seed, seat.cell.device_seed
    if seat.cell.seeds_each_core and seat.world_size > 1:
        # Without a seed, all cores have the notebook's random state, and so draw the same number here.
        host = device = hash((int(torch.randint(2**31, ())) if host is None else host, seat.rank)) % 2**32
    if host is not None:
        seed_generators(host)
    if device is not None and seat.runtime.is_started():
        seat.runtime.set_device_seed(device)


def run_user_code(seat: Seat, run: Callable[[], None], deliver: Callable[[], None]) -> None:
    check_imported_libraries(seat)
    _seed(seat)
    # Starting together keeps one core from drawing random numbers while its sibling thread still seeds.
    if seat.exchange:
        seat.slot[b.WAIT] = b.IN_COLLECTIVE
        seat.exchange.barrier(seat.place, range(seat.exchange.cores))
        seat.slot[b.WAIT] = b.NOT_WAITING
    seat.enter(b.Stage.RUNNING)
    try:
        run()
    finally:
        seat.state(Debugger).detach()
    seat.enter(b.Stage.RETURNED)
    if seat.slot[b.STAYS]:
        seat.state(Orders).disarm()
    conclude(seat, deliver)


def conclude(seat: Seat, deliver: Callable[[], None]) -> None:
    # On every core: the last step's collective is still pending, and core 0 cannot finish it alone.
    seat.runtime.finish(seat)
    seat.state(Background).wait()
    seat.state(Series).close()
    seat.scalars.publish()
    publish_compiles(seat)
    seat.fuses.call("looking for secrets", tell_secrets, seat, vars(seat.module))
    if not seat.cell.sequel:  # it takes longer the more there is, and the host has been looking by then
        seat.emit(e.RamUsed(proportional_size(os.getpid())))
    deliver()
    seat.enter(b.Stage.DONE)
