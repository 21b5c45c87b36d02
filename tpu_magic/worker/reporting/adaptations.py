"""Tells the kernel what has been changed in code that was written for a GPU."""

from tpu_magic.protocol import events as e
from tpu_magic.worker.core import Core, current

CUDA = "`cuda` is the TPU"
_NAMES_FOR_TPUS = frozenset({"tpu", "torch_xla", "xm", "xr", "xmp"})


class Adaptations(set[str]):
    """Holds the adaptations that one core has reported during one cell."""

    def __init__(self, _: Core) -> None:
        super().__init__()


def note(what: str) -> None:
    """Tells the kernel of an adaptation, once for each cell."""
    core = current()
    if what not in (known := core.state(Adaptations)):
        known.add(what)
        core.emit(e.Adapted(what))


def is_for_gpus(core: Core) -> bool:
    """Returns whether the code has used `cuda`, and knows nothing of TPUs."""
    return CUDA in core.state(Adaptations) and not core.cell.identifiers & _NAMES_FOR_TPUS
