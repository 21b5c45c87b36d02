"""How far each `tpu.loader` has got, in a form that a checkpoint can restore."""

import weakref
from dataclasses import dataclass
from typing import Any

from tpu_magic.worker.seat import Seat
from tpu_magic.worker.seeding import Seeds


@dataclass
class Position:
    """How far one loader has got."""

    # The pass that is under way or comes next, and the batches of it that were handed out.
    epoch: int = 0
    batches: int = 0
    # Set by a resume: the next pass continues after `batches`.
    resumed: bool = False
    # Also by a resume: the cell counts steps, so it does not expect the empty rest of a finished pass.
    skip_empty_rest: bool = False
    # Of the order. A resume brings its own, since the notebook may be seeded otherwise by then.
    seed: int | None = None
    # The pass before which that was set, and how often the cell had called `torch.manual_seed` by then.
    seeded_at: int = 0
    seeding: int = 0
    # The pass in which a checkpoint was last written, and its position.
    checkpointed: tuple[int, str] | None = None


def _numbers_in(position: Any) -> list[Any]:
    if isinstance(position, dict | list | tuple):
        items = position.values() if isinstance(position, dict) else position
        return [number for item in items for number in _numbers_in(item)]
    return [position] if type(position) is int else []


class Positions(dict[str, Position]):
    """A loader that is built anew for each epoch, or after the resume, finds its position here."""

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        self._sites: dict[str, list[Any]] = {}
        # In that format, the order does not follow the notebook's seed.
        self.resumed_format_1 = False
        # Built and not yet through a pass, or in the middle of one.
        self.in_use: weakref.WeakSet[Any] = weakref.WeakSet()

    def as_saved(self, position: Any) -> dict[str, tuple[Any, ...]]:
        """After a pass's last batch, a cell whose position names that pass enters it again, to find it empty."""
        saved = {}
        for key, own in self.items():
            here = (own.epoch, repr(position))
            names_this_pass = own.epoch in _numbers_in(position) or own.checkpointed == here
            own.checkpointed = here if own.batches else None
            saved[key] = (own.epoch, own.batches, not names_this_pass, own.seed, own.seeded_at)
        return saved

    def resume(self, saved: dict[str, tuple[Any, ...]]) -> None:
        for key, (epoch, batches, skip_empty_rest, *seed) in saved.items():
            own = self.setdefault(key, Position())
            own.epoch, own.batches, own.resumed, own.skip_empty_rest = epoch, batches, batches > 0, skip_empty_rest
            own.seed, own.seeding = seed[0] if seed else None, self._seat.state(Seeds).count
            own.seeded_at = seed[1] if len(seed) > 1 else 0
            self.resumed_format_1 = not seed

    def start_anew(self) -> None:
        for own in self.values():
            vars(own).update(vars(Position()))

    def origin(self, shape: str) -> str:
        # By order of appearance and not by line number, which an edit of the cell would change.
        sites, site = self._sites.setdefault(shape, []), self._seat.caller()
        if site not in sites:
            sites.append(site)
        return f"{shape}#{sites.index(site)}"
