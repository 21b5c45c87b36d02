"""Runs a core's cells: one, or on kept cores one after another."""

import os
import select
import time

from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.protocol.job import RETURN_VALUE
from tpu_magic.transfer.carried import SharedObjects
from tpu_magic.worker.agent import count_compiles_from_here
from tpu_magic.worker.core import conclude, run_user_code
from tpu_magic.worker.delivery import Delivery
from tpu_magic.worker.edits import EditedModules
from tpu_magic.worker.failure import report_failure
from tpu_magic.worker.orders import Orders
from tpu_magic.worker.program import LoadedProgram, Parcels
from tpu_magic.worker.seat import Seat
from tpu_magic.worker.shards import Shards
from tpu_magic.worker.surroundings import follow_the_notebook


def run_cells(seat: Seat) -> None:
    while not seat.cell.is_last:
        seat.emit(_run_and_stay(seat))
        _wait_for_the_others(seat)
        seat.state(Delivery).let_go()
        if seat.rank:
            seat.state(SharedObjects).promise()
        seat.state(Parcels).release_unused()
        if not seat.shared.receive_cell():
            return
        seat.begin_cell()
        count_compiles_from_here(seat)
    seat.slot[b.STAYS] = 0
    program = _load(seat)
    run_user_code(seat, program.run, program.deliver)


def _wait_for_the_others(seat: Seat) -> None:
    """If one of them fails or hangs, the rescue may take this core's results."""
    while not seat.shared.is_idle() and not select.select([seat.shared.channels.cells], [], [], 0.02)[0]:
        pass


def _load(seat: Seat) -> LoadedProgram:
    seat.enter(b.Stage.LOADING)
    if sequel := seat.cell.sequel:
        follow_the_notebook(sequel.surroundings)
        seat.fuses.call("looking for edited modules", seat.state(EditedModules).tell)
    return LoadedProgram(seat)


def _run_and_stay(seat: Seat) -> e.CellEnded:
    seat.slot[b.STAYS], pid, program = 1, os.getpid(), None
    orders = seat.state(Orders)
    seat.before_call.append(orders.before_call)
    try:
        program = _load(seat)
        run_user_code(seat, program.run, program.deliver)
    except BaseException as error:
        if os.getpid() != pid:  # a fork of the user's
            raise
        report_failure(seat, error, orders.disarm)
    if seat.slot[b.STAGE] == b.Stage.FAILED:
        while seat.slot[b.ORDER] != b.REGROUP:  # or the kernel ends this process
            time.sleep(0.005)
        seat.enter(b.Stage.RETURNED)
        conclude(seat, seat.state(Shards).post if seat.rank else orders.give_all)
    seat.fuses.call("looking for edited modules", seat.state(EditedModules).note)
    if seat.cell.program.is_call:
        vars(seat.module).pop(RETURN_VALUE, None)
    return program.ending() if program else e.CellEnded(frozenset(vars(seat.module)))
