"""Reads the output channels of an attempt."""

from __future__ import annotations

from collections.abc import Callable, Collection

from tpu_magic.watch.lines import Line, Merger, Splitter
from tpu_magic.wire.channels import Channels, Tail

# Of a flood, one read takes only the end.
_MOST_BYTES = 8 * 2**20
_STDERR_KEPT = 16 * 1024
STREAMS = ("stdout", "stderr")


class OutputReader:
    def __init__(self, channels: Channels, log: Callable[[int | None, bytes], None]) -> None:
        """`log` gets all raw output, with the rank that wrote it."""
        self._log = log
        count = len(channels.streams)
        self._readers = [
            {name: (Tail(getattr(streams, name)), Splitter(count - 1)) for name in STREAMS}
            for streams in channels.streams
        ]
        self._mergers = {name: Merger() for name in STREAMS}
        self._unlabelled: dict[str, list[Line]] = {name: [] for name in STREAMS}
        # By slot: a native crash says why only here.
        self.last_stderr = [b""] * count

    def read(self, slot: int, rank: int | None, now: float, final: bool = False) -> bool:
        """Whether the slot wrote anything."""
        wrote = False
        for name, (tail, splitter) in self._readers[slot].items():
            if data := tail.read(_MOST_BYTES):
                wrote = True
                self._log(rank, data)
                if name == "stderr":
                    self.last_stderr[slot] = (self.last_stderr[slot] + data)[-_STDERR_KEPT:]
            if texts := splitter.feed(data, now, final=final):
                if rank is None:
                    self._unlabelled[name] += [Line((), text) for text in texts]
                else:
                    self._mergers[name].add(rank, texts, now)
        return wrote

    def status(self, slot: int) -> str:
        return next(filter(None, (splitter.status for _, splitter in self._readers[slot].values())), "")

    def take(self, now: float, cores: Collection[int], *, cores_over: bool) -> dict[str, list[Line]]:
        """By stream. While cores run, what the cell printed came before theirs; afterwards, after."""
        lines = {}
        for name, merger in self._mergers.items():
            own, self._unlabelled[name] = self._unlabelled[name], []
            merged = merger.take(now, cores, final=cores_over)
            lines[name] = merged + own if cores_over else own + merged
        return lines
