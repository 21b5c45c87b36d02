"""Tells the kernel what has been changed in code that was written for a GPU."""

from tpu_magic.protocol import events as e
from tpu_magic.worker.seat import Seat, current

CUDA = "`cuda` is the TPU"
_NAMES_FOR_TPUS = frozenset({"tpu", "torch_xla", "xm", "xr", "xmp"})


class Adaptations(set[str]):
    """Those of one core's cell."""

    def __init__(self, _: Seat) -> None:
        super().__init__()


def note(what: str) -> None:
    seat = current()
    if what not in (known := seat.state(Adaptations)):
        known.add(what)
        seat.emit(e.Adapted(what))


def is_for_gpus(seat: Seat) -> bool:
    """Whether the code has used `cuda`, and knows nothing of TPUs."""
    return CUDA in seat.state(Adaptations) and not seat.cell.identifiers & _NAMES_FOR_TPUS
