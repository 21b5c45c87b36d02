"""The output of all slots of a launch, on its way to becoming lines."""

import re
from collections.abc import Collection

from tpu_magic.protocol.report import SlotReport
from tpu_magic.watch.lines import Line, Merger, Splitter

STREAMS = ("stdout", "stderr")
# What TorchTPU's native code, gloo, DDP and XLA's partitioner write in every healthy run.
_NOISE = re.compile(
    r"WARNING: All log messages before absl::InitializeLog|E0000 .* library_matcher\.h:\d+\] Unsupported fusion type"
    r"|\[Gloo\] Rank \d+ is connected to|.* Warning: Time stats are currently only collected for CPU and CUDA"
    r"|.* GSPMD sharding propagation is going to be deprecated"
)


class Output:
    """Splits what each slot writes, and merges what several write alike."""

    def __init__(self, cores: int, slots: int) -> None:
        self._splitters = [{name: Splitter(cores) for name in STREAMS} for _ in range(slots)]
        self._mergers = {name: Merger() for name in STREAMS}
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
        """By stream. While cores run, what the cell printed came before theirs; afterwards, after."""
        lines = {}
        for name, merger in self._mergers.items():
            own, self._unlabelled[name] = self._unlabelled[name], []
            merged = merger.take(now, cores, final=cores_over)
            lines[name] = merged + own if cores_over else own + merged
        return lines
