"""Draws the metrics as SVG charts, each with its lines, the band of their values, axes, marks and a legend.

`grouped` decides which curves share a chart, `charts` in how much detail each is drawn, and `chart` draws one.
"""

import base64
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from html import escape

from tpu_magic.protocol.chart_data import Bin, Mark, Trace, rebinned
from tpu_magic.units import counted
from tpu_magic.views import html as h
from tpu_magic.views.text import in_order, number, without_split

_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
# In half pixels, so that whole numbers do.
_WIDTH, _HEIGHT = 520, 250
_TOP, _BOTTOM, _RIGHT = 28, 216, 506
# An image cannot inherit the page's colour. This one can be read on white and on black.
_INK = "#787878"
# Each line has its colour and its pattern: of the stroke, and as the legend spells it.
_PENS = (
    (h.BLUE, "none", "———"),
    (h.AMBER, "12 6", "– – –"),
    (h.GREEN, "1 7", "· · · ·"),
    (h.PURPLE, "14 7 1 7", "– · –"),
    ("#0891b2", "28 8", "— —"),
    ("#db2777", "14 7 1 7 1 7", "– · ·"),
)
MOST_LINES = len(_PENS)
# A curve that a spike would press into so small a part of the height gets a log scale.
_SQUASHED = 1 / 20
# These keep a saved summary under 200 KB.
_MOST_CHARTED = 40
_BINS_IN_ALL = 2400


@dataclass(frozen=True)
class Scale:
    """Maps values to pixels, so that `low` lands at `start`, and `high` at `end`."""

    low: float
    high: float
    start: int
    end: int
    is_log: bool = False

    def _flat(self, value: float) -> float:
        # Halves, because the distance between two finite floats can be infinite.
        return math.log10(value) if self.is_log else value / 2

    def __call__(self, value: float) -> int:
        low, high = self._flat(self.low), self._flat(self.high)
        return round(
            self.start + (self.end - self.start) * ((self._flat(value) - low) / (high - low) if high > low else 0.5)
        )

    def ticks(self, smallest_step: float = 0) -> list[float]:
        """Returns two to five round values for the axis, unless all values are alike."""
        if self.is_log:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            return [10.0**power for power in powers[:: math.ceil(len(powers) / 5)]]
        rough = max((self.high / 2 - self.low / 2) / 2.5, smallest_step)
        if rough <= max(abs(self.low) * 1e-7, 1e-300) or self.low == self.high:
            return [self.low]
        power = 10.0 ** math.floor(math.log10(rough))
        step = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
        return [count * step for count in range(math.ceil(self.low / step), math.floor(self.high / step + 1e-9) + 1)]


def tick_labels(ticks: list[float]) -> list[str]:
    """Formats the ticks with as few digits as tell them apart."""

    def label(value: float, digits: int) -> str:
        unit, prefix = next(((unit, prefix) for unit, prefix in _PREFIXES if unit <= abs(value) < unit * 1e3), (1, ""))
        return f"{value / unit:.{digits}g}{prefix}".replace("e-0", "e-").replace("e+", "e")

    choices = ([label(tick, digits) for tick in ticks] for digits in range(3, 18))
    return next(labels for labels in choices if len(set(labels)) == len(set(ticks)))


@dataclass(frozen=True)
class ChartLine:
    """Holds one line of a chart. `pen` is its index among the patterns, and `origin` says whose values it shows."""

    name: str
    trace: Trace
    pen: int = 0
    origin: str = ""


def origin_of(trace: Trace, cores: int) -> str:
    values = trace.latest.values()
    if len(values) == 1:
        return f"core {next(iter(trace.latest))}" if cores > 1 else ""
    if len(set(map(number, values))) == 1:
        return ""
    finite = [value for value in values if math.isfinite(value)] or [math.nan]
    return f"mean of {counted(len(values), 'core')}, {number(min(finite))} to {number(max(finite))}"


def chart(
    lines: Sequence[ChartLine],
    marks: Sequence[Mark] = (),
    *,
    is_saved: bool = False,
    label: Callable[[float], str] = number,
) -> str:
    """Returns the HTML of one chart.

    A saved chart is an image with the user's text beside it, since an untrusted notebook loses inline SVG.
    """
    extents = [extent for line in lines if (extent := line.trace.extent)]
    low, high = min((low for low, _ in extents), default=0), max((high for _, high in extents), default=0)
    means = [part.mean for line in lines for part in line.trace.bins if part.values]
    is_log = 0 < low < high / 100 and statistics.median(means) < high * _SQUASHED
    picture = _svg(lines, marks if lines[0].trace.axis == "step" else (), low, high, is_log, label)
    names = escape(", ".join(line.name for line in lines))
    if is_saved:
        data = base64.b64encode(picture.replace("<svg", "<svg xmlns='http://www.w3.org/2000/svg'").encode()).decode()
        picture = (
            f'<img src="data:image/svg+xml;base64,{data}" alt="{names}" style="display:block;margin:0;width:100%">'
        )
    else:
        picture = picture.replace("<svg", f'<svg role="img" aria-label="{names}" style="display:block;width:100%"')
    span = f"range {label(low)} to {label(high)}" if extents else "no finite value"
    footer = f"{span}{', log scale' if is_log else ''}; by {lines[0].trace.axis}"
    return (
        f'<div style="display:inline-block;vertical-align:bottom;width:{_WIDTH // 2}px;max-width:100%;'
        f'margin:0 10px 8px 0;overflow-wrap:anywhere">{"".join(_legend(line, len(lines), label) for line in lines)}'
        f"{picture}<small>{h.faint(footer)}</small></div>"
    )


def _legend(line: ChartLine, among: int, label: Callable[[float], str]) -> str:
    colour, _, pattern = _PENS[line.pen]
    sample = f'<b style="color:{colour}">{pattern}</b> ' if among > 1 else ""
    gap = "<br>" if len(line.trace.latest) > 1 else " "  # figures that wrap only at times would shake the page
    origin = f"{gap}<small>{h.faint(line.origin)}</small>" if line.origin else ""
    return f"<div>{sample}{h.plain(line.name)} <b>{label(line.trace.last)}</b>{origin}</div>"


def _svg(
    lines: Sequence[ChartLine],
    marks: Sequence[Mark],
    low: float,
    high: float,
    is_log: bool,
    label: Callable[[float], str],
) -> str:
    y = Scale(low, high, _BOTTOM - 6, _TOP + 4, is_log)
    ticks = y.ticks() if label is number else sorted({low, high})
    labels = tick_labels(ticks) if label is number else list(map(label, ticks))
    left = 14 + 12 * max(4, *map(len, labels))
    places = [part.at for line in lines for part in line.trace.bins] + [mark.step for mark in marks]
    is_from_the_start = min(places) < (max(places) - min(places)) / 10
    x = Scale(0 if is_from_the_start else min(places), max(places), left, _RIGHT)
    grid = "".join(f"M{left} {y(tick)}H{_RIGHT}" for tick in ticks)
    words = [_words(left - 8, y(tick) + 7, text, "end") for tick, text in zip(ticks, labels, strict=True)]
    ticks = x.ticks(smallest_step=1)
    words += [
        _words(min(x(at), _WIDTH - 24), _HEIGHT - 6, text) for at, text in zip(ticks, tick_labels(ticks), strict=True)
    ]
    frame = f"M{left} {_TOP}V{_BOTTOM}H{_RIGHT}" + "".join(f"M{x(tick)} {_BOTTOM}v7" for tick in ticks)
    return (
        f"<svg viewBox='0 0 {_WIDTH} {_HEIGHT}' fill='none' stroke-width='2' stroke-linejoin='round' "
        f"font-size='21' font-family='sans-serif'><path d='{grid}' stroke='{_INK}' opacity='.2'/>"
        f"<path d='{frame}' stroke='{_INK}'/><g fill='{_INK}' text-anchor='middle'>{''.join(words)}</g>"
        f"{_marks(lines, marks, x)}{''.join(_line(line, x, y) for line in lines)}</svg>"
    )


def _words(x: int, y: int, text: str, anchor: str = "") -> str:
    return f"<text x='{x}' y='{y}'" + (f" text-anchor='{anchor}'" if anchor else "") + f">{text}</text>"


def _line(line: ChartLine, x: Scale, y: Scale) -> str:
    colour, dashes, _ = _PENS[line.pen]
    path = band = dots = ""
    for is_finite, group in itertools.groupby(line.trace.bins, key=lambda part: part.values > 0):
        parts: list[Bin] = list(group) if is_finite else []
        means = [f"{x(part.at)} {y(part.mean)}" for part in parts]
        path += f"M{' '.join(means)}" if len(means) > 1 else ""
        if len(means) == 1 or len(line.trace.bins) <= 20:
            dots += "".join(f"M{mean}h0" for mean in means)
        if any(part.high > part.low for part in parts):
            outline = [(part.at, part.high) for part in parts] + [(part.at, part.low) for part in reversed(parts)]
            band += f"M{' '.join(f'{x(at)} {y(value)}' for at, value in outline)}z"
    shapes = (
        (band, f"fill='{colour}' fill-opacity='.18' stroke-opacity='.4' stroke-width='1.5'"),
        (path, f"stroke-width='3' stroke-dasharray='{dashes}'"),
        (dots, "stroke-width='8'"),
    )
    drawn = "".join(f"<path d='{shape}' {style}/>" for shape, style in shapes if shape)
    return f"<g stroke='{colour}' stroke-linecap='round'>{drawn}</g>"


def _marks(lines: Sequence[ChartLine], marks: Sequence[Mark], x: Scale) -> str:
    checkpoints = sorted({x(mark.step) // 8 * 8 + 4 for mark in marks if mark.kind == "checkpoint"})
    drawn = f"<path d='{''.join(f'M{at} {_BOTTOM - 11}l6 11h-12z' for at in checkpoints)}' fill='{h.GREEN}'/>"
    events: set[tuple[int, str]] = {(x(mark.step), mark.kind) for mark in marks if mark.kind != "checkpoint"}
    if firsts := [at for line in lines if (at := line.trace.first_non_finite) is not None]:
        events.add((x(max(x.low, min(firsts))), "NaN"))
    # Of those that crowd, each kind is named once, in a row of its own.
    rows: list[int] = []
    named: dict[str, int] = {}
    for at, word in sorted(events):
        colour = h.PURPLE if word == "retry" else h.RED
        drawn += f"<path d='M{at} {_TOP - 4}V{_BOTTOM}' stroke='{colour}' stroke-dasharray='5 5'/>"
        if (middle := min(at, _WIDTH - 32)) - named.get(word, -_WIDTH) > 70:
            row = next((row for row, taken in enumerate(rows) if middle - taken > 70), len(rows))
            rows[row : row + 1], named[word] = [middle], middle
            drawn += f"<g fill='{colour}'>{_words(middle, _TOP - 9 + 22 * row, word, 'middle')}</g>"
    return drawn if checkpoints or events else ""


def grouped(traces: Mapping[str, Trace], cores: int) -> list[list[ChartLine]]:
    """Groups the traces that share a chart, such as `loss`, `val_loss` and `train/loss`."""
    groups: dict[tuple[str, str], list[ChartLine]] = {}
    for name in in_order(traces):
        trace = traces[name]
        group = groups.setdefault((without_split(name), trace.axis), [])
        if len(group) == MOST_LINES:
            group = groups.setdefault((name, f"{trace.axis} alone"), [])
        group.append(ChartLine(name, trace, len(group), origin_of(trace, cores)))
    return list(groups.values())


def charts(groups: Sequence[list[ChartLine]], marks: Sequence[Mark] = (), *, is_saved: bool = False) -> list[str]:
    """Returns the HTML of each group's chart, and then a list of any names for which there is no room."""
    charted = groups[:_MOST_CHARTED]
    bins = max(12, _BINS_IN_ALL // max(1, sum(map(len, charted))))
    drawn = []
    for place, group in enumerate(charted):
        lines = [replace(line, trace=replace(line.trace, bins=rebinned(line.trace.bins, bins))) for line in group]
        # Every chart has the same checkpoints, and in a long run they are many.
        own = marks if place < 6 else [mark for mark in marks if mark.kind != "checkpoint"][-6:]
        drawn.append(chart(lines, own, is_saved=is_saved))
    rest = _figures(line for group in groups[_MOST_CHARTED:] for line in group)
    return drawn + ([h.code(rest)] if rest else [])


def _figures(lines: Iterable[ChartLine]) -> str:
    rows = []
    for line in lines:
        low, high = line.trace.extent or (0, 0)
        extent = f" ({number(low)} to {number(high)})" if low < high else ""
        rows.append(f"{line.name[:60]} {number(line.trace.last)}{extent}")
    return "\n".join(rows)


def key(groups: Sequence[list[ChartLine]], marks: Sequence[Mark]) -> str:
    """Returns the note that explains the bands and the checkpoint marks."""
    has_band = any(part.high > part.low for group in groups[:6] for line in group for part in line.trace.bins)
    parts = [h.faint("A line is the mean, and its band runs from the lowest value to the highest.")] if has_band else []
    if groups and any(mark.kind == "checkpoint" for mark in marks):
        parts.append(f'<span style="color:{h.GREEN}">&#9650;</span> {h.faint("checkpoint")}')
    return f"<div><small>{' '.join(parts)}</small></div>" if parts else ""


def saved(groups: Sequence[list[ChartLine]], marks: Sequence[Mark] = (), *beside: str, unfolded: int = 11) -> str:
    """Returns the charts in the form that stays in the notebook. Those after the first `unfolded` are folded away."""
    drawn = charts(groups, marks, is_saved=True)
    more = h.folded_html(f"{sum(map(len, groups[unfolded:])):,} more", "".join(drawn[unfolded:]))
    return "".join([*drawn[:unfolded], *beside, key(groups, marks), more if drawn[unfolded:] else ""])
