"""Works out when a core's device runs the collectives that its host has traced, and enters them in the ledger.

A token chains all collectives since the last sync, so any graph runs the first so many of them. A read runs
those that its value needs, and leaves them pending: the next read, or the sync, runs them again.
"""

import re
import sys
import weakref
from typing import Any

from tpu_magic.backends.xla.native import native, pending_among
from tpu_magic.protocol import board as b
from tpu_magic.protocol import events as e
from tpu_magic.protocol.frames import Frame, user_frame
from tpu_magic.protocol.snapshot import EarlyRead
from tpu_magic.worker.seat import Seat

# The second is a virtual core's: a custom call whose last result is its token.
_NODE = re.compile(
    r" xla::(cross_replica_sum|all_gather|reduce_scatter|all_to_all|collective_permute)\(|\[\]\) xla::custom_call\("
)
_MOST_REMEMBERED = 4096


class Executions:
    """One core's."""

    # False where virtual cores compute each collective as it is called.
    are_lazy = True

    def __init__(self, seat: Seat) -> None:
        self._seat = seat
        # Since the last sync: each call's id, or None for one that is not for the ledger, and one of its results.
        self._traced: list[int | None] = []
        self._results: list[Any] = []
        # How many of them a read has run, and how many the optimizer's last step has taken in.
        self._already_run = self._before_step = 0
        self._reads: list[tuple[weakref.ref[Any], int, Frame | None]] = []
        self._needs: dict[tuple[Any, ...], int] = {}
        self._told: set[tuple[Frame | None, bool]] = set()
        # That of virtual cores. Alive at a sync, it would keep unused collectives in the graph.
        self.token: Any = None
        # Whether the all-reduces since the last sync pin their layout. XLA refuses a graph that has both kinds.
        self.pins_layout: bool | None = None

    def trace(self, call: int | None, result: Any) -> None:
        self._traced.append(call)
        self._results.append(result)

    def after_step(self) -> None:
        self._before_step = len(self._traced)

    def runs_collectives(self, pending: list[Any]) -> bool:
        """Whether reading them would."""
        return bool(self._traced and _NODE.search(native._get_xla_tensors_text(pending)))

    def has_traced(self) -> bool:
        return bool(self._traced)

    def last_pending_result(self) -> list[Any]:
        """While that is held, a sync runs all collectives up to it, whichever of them this core still uses."""
        return pending_among(self._results)[-1:]

    def before_read(self, pending: list[Any]) -> bool:
        """Whether the read runs collectives."""
        if not self._traced or not (count := self._needed_by(pending)):
            return False
        site = self._seat.caller()
        self._reads.append((weakref.ref(pending[-1]), count, site))
        self._tell(site, is_rerun=False)
        self._run(count)
        return True

    def _needed_by(self, pending: list[Any]) -> int:
        """The text of a large graph takes long to make, and a loop's reads repeat."""
        frame = user_frame(sys._getframe())
        place = frame and (frame.f_code, frame.f_lasti)
        key = (place, len(self._reads), len(pending), pending[0].shape, self._before_step, *self._traced)
        if key not in self._needs:
            if len(self._needs) == _MOST_REMEMBERED:
                self._needs.clear()
            self._needs[key] = min(len(_NODE.findall(native._get_xla_tensors_text(pending))), len(self._traced))
        return self._needs[key]

    def before_sync(self) -> None:
        self.token = self.pins_layout = None
        if not (count := len(self._traced)):
            return
        if self._before_step < count and (needed := self._known_to_be_needed()) < count:
            # The rest is dropped, unless a tensor that was made from it lives on. Nothing says whether one does.
            self._seat.slot[b.DOUBTS] += 1
            count = needed if self._already_run == count else count
        self._run(count)
        self._traced, self._results, self._reads = [], [], []
        self._already_run = self._before_step = 0

    def _known_to_be_needed(self) -> int:
        held = [(weakref.ref(result), at) for at, result in enumerate(self._results, 1) if result is not None]
        self._results = []
        held += [(read, count) for read, count, _ in self._reads]
        return max([self._before_step, *(count for tensor, count in held if pending_among([tensor()]))])

    def _run(self, count: int) -> None:
        if again := min(count, self._already_run):
            self._seat.slot[b.RERUNS] += again
            for site in {site for _, _, site in self._reads}:
                self._tell(site, is_rerun=True)
        for call in self._traced[:count]:
            if call is not None:
                self._seat.count_execution(call)
        if self._reads:
            self._already_run = max(self._already_run, count)

    def _tell(self, site: Frame | None, *, is_rerun: bool) -> None:
        if (site, is_rerun) not in self._told:
            self._told.add((site, is_rerun))
            self._seat.emit(e.ReadEarly(EarlyRead(site, self._seat.slot[b.CALLS], is_rerun)))
