"""The life of a core, and of the process that it runs in."""

import os
from collections.abc import Callable

from tpu_magic.machine.processes import proportional_size
from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.worker.agent import publish_compiles
from tpu_magic.worker.background import Background
from tpu_magic.worker.debugger import Debugger
from tpu_magic.worker.missing_patches import check_imported_libraries
from tpu_magic.worker.orders import Orders
from tpu_magic.worker.output import redirect
from tpu_magic.worker.program import install_main
from tpu_magic.worker.seat import Seat, take_seats
from tpu_magic.worker.secrets import KnownSecrets
from tpu_magic.worker.seeding import seed_at_the_start
from tpu_magic.worker.series import Series
from tpu_magic.worker.spoiled import FiniteWatch, GradientWatch


def take_over_process(seats: list[Seat]) -> None:
    """From here on, this process speaks for these seats."""
    take_seats(seats)
    for seat in reversed(seats):
        seat.occupy()
    redirect(seats[0].streams)
    install_main()


def run_user_code(seat: Seat, run: Callable[[], None], deliver: Callable[[], None], body: Seat | None = None) -> None:
    """`body` is the cell that has spawned this core."""
    check_imported_libraries(seat)
    seed_at_the_start(seat, body)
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
    if not seat.last_error:
        seat.state(GradientWatch).close()
        seat.state(FiniteWatch).close()
    publish_compiles(seat)
    seat.fuses.call("looking for secrets", seat.state(KnownSecrets).search)
    if not seat.cell.sequel:  # it takes longer the more there is, and the host has been looking by then
        seat.emit(e.RamUsed(proportional_size(os.getpid())))
    deliver()
    seat.enter(b.Stage.DONE)
