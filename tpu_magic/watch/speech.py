"""What one core's output says about it. Pure."""

from collections import deque

from tpu_magic.protocol import board as b
from tpu_magic.protocol.report import SlotReport

_STDERR_KEPT = 16 * 1024
# A process that lives on for this long, or makes this many more steps, did not die of what it wrote.
_SURVIVED_SECONDS, _SURVIVED_STEPS = 1.5, 2


class Speech:
    """Tells news from chatter: what background threads print, and lines that the core only repeats.

    What native code and other programs print counts as repeated, and so is progress only beside other work.
    """

    def __init__(self) -> None:
        self._counted = self._repeated = self._fresh = self._unwritten = 0
        self.has_news = self.has_repeated = False
        # Each piece with the time and the step at which it came.
        self._stderr: deque[tuple[float, int, bytes]] = deque()

    def update(self, now: float, report: SlotReport, is_beating: bool) -> None:
        slot, written = report.counters, len(report.stdout) + len(report.stderr)
        total = slot[b.BACKGROUND_BYTES] + slot[b.REPEATED_BYTES] + slot[b.FRESH_BYTES]
        counted, self._counted = total - self._counted, total
        uncounted = written - counted - self._unwritten
        # What is counted is written a moment later, unless the cell has sent its output elsewhere.
        self._unwritten = max(0, min(counted, -uncounted))
        self.has_news, self._fresh = slot[b.FRESH_BYTES] != self._fresh, slot[b.FRESH_BYTES]
        self.has_repeated = uncounted > 0 or slot[b.REPEATED_BYTES] != self._repeated
        self._repeated = slot[b.REPEATED_BYTES]
        while self._stderr and (
            (is_beating and now - self._stderr[0][0] > _SURVIVED_SECONDS)
            or slot[b.STEPS] - self._stderr[0][1] >= _SURVIVED_STEPS
            or len(self._stderr) > 64
        ):
            self._stderr.popleft()
        if report.stderr:
            self._stderr.append((now, slot[b.STEPS], report.stderr[-_STDERR_KEPT:]))

    @property
    def last_stderr(self) -> bytes:
        """A native crash says why only here."""
        return b"".join(piece for _, _, piece in self._stderr)[-_STDERR_KEPT:]
