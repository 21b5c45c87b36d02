"""A small line chart in SVG."""

import math
from collections.abc import Callable, Sequence
from html import escape

from tpu_magic.protocol.snapshot import Point
from tpu_magic.views.text import number

WIDTH, HEIGHT = 280, 64
_MARGIN = 3


def _scale(values: Sequence[float], start: float, end: float) -> Callable[[float], float]:
    # Halves, because the distance between two finite floats can be infinite.
    low, high = min(values) / 2, max(values) / 2
    return lambda value: start + (end - start) * ((value / 2 - low) / (high - low) if high > low else 0.5)


def chart(
    name: str, points: Sequence[Point], colour: str, alert: str, axis: str = "step", label: Callable = number
) -> str:
    """NaN and infinite values break the line and leave a mark in the `alert` colour."""
    finite = [value for _, value in points if math.isfinite(value)]
    x = _scale([step for step, _ in points], _MARGIN, WIDTH - _MARGIN)
    y = _scale(finite or [0], HEIGHT - _MARGIN, _MARGIN)
    line, marks, pen_is_down = "", "", False
    for step, value in points:
        if math.isfinite(value):
            line += f"{'L' if pen_is_down else 'M'}{x(step):.1f} {y(value):.1f}" + ("" if pen_is_down else "h0")
        else:
            marks += f"M{x(step):.1f} 0V{HEIGHT}"
        pen_is_down = math.isfinite(value)
    last = points[-1][1]
    extent = f"{label(min(finite))} to {label(max(finite))}" if finite else "no finite value"
    return (
        f'<div style="width:{WIDTH}px">'
        '<div style="display:flex;justify-content:space-between;gap:8px">'
        f'<span style="overflow:hidden;text-overflow:ellipsis;white-space:nowrap">{escape(name)}</span>'
        f'<b style="color:{"inherit" if math.isfinite(last) else alert}">{label(last)}</b></div>'
        f'<svg width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}" role="img" '
        f'aria-label="{escape(name)}" style="display:block;background:rgba(128,128,128,.08);border-radius:4px">'
        f'<path d="{marks}" stroke="{alert}" stroke-opacity=".6"/>'
        f'<path d="{line}" fill="none" stroke="{colour}" stroke-width="{1.6 if len(finite) > 1 else 5}" '
        'stroke-linejoin="round" stroke-linecap="round"/></svg>'
        '<div style="display:flex;justify-content:space-between;opacity:.65;font-size:11px">'
        f"<span>{extent}</span><span>{axis} {points[0][0]:,} to {points[-1][0]:,}</span></div></div>"
    )
