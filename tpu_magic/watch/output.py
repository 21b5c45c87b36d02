"""Turns the cores' raw output into labelled lines, which are merged where identical and bounded in number."""

import codecs
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

from tpu_magic.protocol.report import SlotReport
from tpu_magic.units import core_list, counted

# How long a line waits for the other cores to print it too, and an unfinished line for its end.
_HOLD = 0.6
# How long after that a core that is late with a line only refers to it.
_REMEMBER = 60
_LONGEST_LINE = 5000
# Each stream of each core may print this many lines at once, and then so many a second. With a line
# counting once for each 100 characters, eight cores stay below Jupyter's limit of 3 MB in 3 seconds.
_BURST = 2000
_REFILL = 10
_TAIL = 5
_TAIL_EVERY = 2.0
# Escape codes other than colours, which a notebook would show as text.
_CURSOR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-ln-z]")
STREAMS = ("stdout", "stderr")
# What TorchTPU's native code, gloo, DDP and XLA's partitioner write in every healthy run.
_NOISE = re.compile(
    r"WARNING: All log messages before absl::InitializeLog|E0000 .* library_matcher\.h:\d+\] Unsupported fusion type"
    r"|\[Gloo\] Rank \d+ is connected to|.* Warning: Time stats are currently only collected for CPU and CUDA"
    r"|.* GSPMD sharding propagation is going to be deprecated"
)


class Line(NamedTuple):
    """Holds a line of output, and the cores that printed it."""

    # Empty for the cell's own process.
    ranks: tuple[int, ...]
    text: str

    def __str__(self) -> str:
        return f"[{core_list(self.ranks)}] {self.text}" if self.ranks else self.text


class LineSplitter:
    """Splits one stream of one core into lines, and drops most of those that come too fast."""

    def __init__(self, cores: int = 1) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._partial, self._partial_since = "", 0.0
        self._burst = self._allowance = _BURST / max(1, cores / 8)
        self._refilled_at = self._tail_at = 0.0
        self._tail: deque[str] = deque(maxlen=_TAIL)
        self._dropped = 0

    @property
    def status(self) -> str:
        return _visible(self._partial)[:200] if "\r" in self._partial else ""

    def feed(self, data: bytes, now: float, *, final: bool = False) -> list[str]:
        if data and not self._partial:
            self._partial_since = now
        *lines, self._partial = (self._partial + self._decoder.decode(data, final)).split("\n")
        if lines:
            self._partial_since = now
        if "\r" in self._partial and not final:
            self._partial = self._partial[self._partial.rstrip("\r").rfind("\r") :][-_LONGEST_LINE:] or "\r"
        elif self._partial and (final or now - self._partial_since > 2 * _HOLD):
            lines, self._partial = [*lines, self._partial], ""
        return self._within_budget(lines, now, final)

    def _within_budget(self, lines: list[str], now: float, final: bool) -> list[str]:
        self._allowance = min(self._burst, self._allowance + (now - self._refilled_at) * _REFILL)
        self._refilled_at = now
        shown: list[str] = []
        while len(shown) < len(lines) and self._allowance > 0 and not self._dropped:
            shown.append(_visible(lines[len(shown)]))
            self._allowance -= 1 + len(shown[-1]) // 100
        if rest := lines[len(shown) :]:
            self._tail_at = self._tail_at if self._dropped else now
            self._dropped += len(rest)
            self._tail.extend(map(_visible, rest[-_TAIL:]))
        if self._dropped and (final or now - self._tail_at >= _TAIL_EVERY):
            if hidden := self._dropped - len(self._tail):
                shown.append(f"[... {counted(hidden, 'line')} not shown ...]")
            shown += self._tail
            self._tail.clear()
            self._dropped = 0
        return shown


def _visible(line: str) -> str:
    """Returns what a terminal would leave of the line on the screen."""
    text = _CURSOR_CODE.sub("", line.rstrip("\r").rpartition("\r")[2])
    return text if len(text) <= _LONGEST_LINE else f"{text[:_LONGEST_LINE]} [... cut]"


@dataclass
class _Shown:
    """Remembers a line that has been shown, and that other cores may yet print."""

    ranks: tuple[int, ...]
    # Those that have printed it by now.
    seen: set[int]
    number: int
    at: float


class LineMerger:
    """Shows a line that several cores print once, and keeps each core's lines in their order."""

    def __init__(self) -> None:
        self._queues: dict[int, deque[tuple[str, float]]] = {}
        self._pending: dict[int, Counter[str]] = {}
        self._shown: OrderedDict[str, deque[_Shown]] = OrderedDict()
        self._count = 0

    def add(self, rank: int, texts: list[str], now: float) -> None:
        self._queues.setdefault(rank, deque()).extend((text, now) for text in texts)
        self._pending.setdefault(rank, Counter()).update(texts)

    def take(self, now: float, cores: Collection[int], *, final: bool = False) -> list[Line]:
        lines = []
        while choice := self._next(now, set(cores), final):
            text, speakers = choice
            for rank in speakers:
                self._queues[rank].popleft()
                self._pending[rank][text] -= 1
                if not self._pending[rank][text]:
                    del self._pending[rank][text]
            lines.append(Line(speakers, self._first_time(text, speakers, set(cores), now)))
            self._count += 1
        return lines

    def _next(self, now: float, cores: set[int], final: bool) -> tuple[str, tuple[int, ...]] | None:
        heads = sorted((queue[0][1], rank, queue[0][0]) for rank, queue in self._queues.items() if queue)
        fallback = None
        for since, _, text in heads:
            speakers = tuple(sorted(rank for _, rank, head in heads if head == text))
            earlier = self._earlier(text, speakers, now)
            due = final or now - since >= _HOLD
            if cores <= {*speakers, *(earlier.seen if earlier else ())}:
                return text, speakers
            # Another core will get to this line too, once its lines before it are out.
            coming = any(text in pending for rank, pending in self._pending.items() if rank not in speakers)
            if due and not coming:
                return text, speakers
            if due and fallback is None:
                fallback = (text, speakers)
        all_due = final or all(now - since >= _HOLD for since, _, _ in heads)
        return fallback if all_due else None

    def _earlier(self, text: str, speakers: tuple[int, ...], now: float) -> _Shown | None:
        recent = (shown for shown in self._shown.get(text, ()) if now - shown.at < _REMEMBER)
        return next((shown for shown in recent if shown.seen.isdisjoint(speakers)), None)

    def _first_time(self, text: str, speakers: tuple[int, ...], cores: set[int], now: float) -> str:
        if text.strip() and (earlier := self._earlier(text, speakers, now)):
            earlier.seen.update(speakers)
            distance = counted(self._count - earlier.number, "line")
            return f"(the same as {core_list(earlier.ranks)}, {distance} up)"
        if not cores <= set(speakers):
            self._shown.setdefault(text, deque(maxlen=20)).append(_Shown(speakers, set(speakers), self._count, now))
            self._shown.move_to_end(text)
            if len(self._shown) > 1000:
                self._shown.popitem(last=False)
        return text


class Output:
    """Splits what each slot writes, and merges what several write alike."""

    def __init__(self, cores: int, slots: int) -> None:
        self._splitters = [{name: LineSplitter(cores) for name in STREAMS} for _ in range(slots)]
        self._mergers = {name: LineMerger() for name in STREAMS}
        self._unlabelled: dict[str, list[Line]] = {name: [] for name in STREAMS}

    def feed(self, slot: int, rank: int | None, report: SlotReport, now: float, final: bool) -> None:
        for name, splitter in self._splitters[slot].items():
            texts = splitter.feed(getattr(report, name), now, final=final)
            if texts := [text for text in texts if not _NOISE.match(text)]:
                if rank is None:
                    self._unlabelled[name] += [Line((), text) for text in texts]
                else:
                    self._mergers[name].add(rank, texts, now)

    def status(self, slot: int) -> str:
        return next(filter(None, (splitter.status for splitter in self._splitters[slot].values())), "")

    def take(self, now: float, cores: Collection[int], *, cores_over: bool) -> dict[str, list[Line]]:
        """Returns the ready lines by stream.

        The job process's come before the cores' while those run, and then after.
        """
        lines = {}
        for name, merger in self._mergers.items():
            own, self._unlabelled[name] = self._unlabelled[name], []
            merged = merger.take(now, cores, final=cores_over)
            lines[name] = merged + own if cores_over else own + merged
        return lines
