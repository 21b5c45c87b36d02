"""Draws the dashboard and the summary of a map, with a row for each item."""

from collections import Counter

from tpu_magic.units import counted, duration, size
from tpu_magic.views import charts, dashboard, text
from tpu_magic.views import html as h
from tpu_magic.views.charts import ChartLine
from tpu_magic.views.scene import Item, Scene

_MOST_ROWS, _MOST_REMARKS = 40, 10
_COLUMNS = (
    *(h.Column("Item", 170), h.Column("Phase", 110), h.Column("Core", 30), h.Column("Time", 80), h.Column("RAM", 64)),
    h.Column("", 260, grows=True),
)
_COLOURS = {**dashboard.STATUS_COLOURS, "running": h.BLUE, "waiting": h.GREY}
# Which rows are shown, where there are too many.
_INTEREST = ("running", "failed", "hung", "stopped", "succeeded", "waiting")


def opening(scene: Scene) -> str:
    layout = scene.heading.layout
    return f"{counted(len(scene.items), 'item')} on {layout}" + (" (a rehearsal, not a TPU)" if layout.virtual else "")


def counts(scene: Scene) -> str:
    found = Counter(item.state for item in scene.items)
    return ", ".join(f"{found[state]} {state}" for state in _INTEREST if found[state])


def _shown(scene: Scene) -> list[Item]:
    chosen = sorted(scene.items, key=lambda item: _INTEREST.index(item.state))[:_MOST_ROWS]
    return sorted(chosen, key=lambda item: item.index)


def _figures(item: Item) -> list[str]:
    snapshot = item.scene and item.scene.snapshot
    return [text.steps(snapshot.cores), *text.latest(snapshot.traces)] if snapshot else []


def _remarks(scene: Scene) -> list[str]:
    """Returns the items' failures and remarks. What several items have alike is said once."""
    said: dict[str, list[str]] = {}
    for item in scene.items:
        own = item.scene
        facts = [fact for fact in own.facts if "--restore" in fact] if own and item.failure else []
        failure = None if item.state == "stopped" else item.failure
        for remark in filter(None, [failure, *facts, *(text.remarks(own) if own else ())]):
            said.setdefault(remark, []).append(str(item.index))
    lines = [f"Item{'s' if len(who) > 1 else ''} {text.listed(who, 8)}: {remark}" for remark, who in said.items()]
    return [*lines[:_MOST_REMARKS], *["`%tpu_runs` has the rest."] * (len(lines) > _MOST_REMARKS), *scene.facts]


def progress_line(scene: Scene) -> str:
    running = (f"item {item.index}: {', '.join(_figures(item))}" for item in scene.items if item.state == "running")
    return " | ".join([counts(scene), *running])


def summary(scene: Scene) -> str:
    rows = (f"Item {item.index}, {item.label}: {', '.join([item.state, *_figures(item)])}" for item in _shown(scene))
    return "\n".join([f"The map of {opening(scene)} is over: {counts(scene)}.", *rows, *_remarks(scene)])


def _row(item: Item) -> list[str]:
    snapshot, phase, progress, ram = item.scene and item.scene.snapshot, item.state, "", ""
    if snapshot and item.state == "running":
        core = snapshot.active[0]
        phase, ram = snapshot.phase(core), size(snapshot.ram) if snapshot.ram else ""
        progress = text.whereabouts(snapshot, core) or (text.position(core.progress) if core.progress else "")
    elif snapshot and (peak := snapshot.cores[0].peak_ram):
        ram = size(peak)
    seconds = item.seconds or (item.scene and item.scene.elapsed)
    cells = ("" if item.core is None else item.core, duration(seconds) if seconds else "", ram)
    figures = h.plain(", ".join(_figures(item)))
    name = f"{item.index} {h.faint(item.label)}"
    return [name, h.dot(phase, _COLOURS[item.state]), *map(h.plain, cells), f"{figures} {h.faint(progress)}"]


def parts(scene: Scene) -> dashboard.Parts:
    status = scene.run.status
    return dashboard.Parts(
        h.row(h.pill(status.capitalize(), _COLOURS[status]), h.plain(counts(scene))),
        h.faint(opening(scene)),
        cores=h.wrapping_table(_COLUMNS, map(_row, _shown(scene))),
        remarks=h.stack(*(h.box(h.GREY, h.prose(remark)) for remark in _remarks(scene))),
    )


def _curves(scene: Scene) -> list[list[ChartLine]]:
    """Returns the first curve of each item that is drawn."""
    drawn = [item for item in _shown(scene) if item.state == "running" or scene.run.status != "running"]
    traces = [(item.index, item.scene.snapshot.traces) for item in drawn if item.scene and item.scene.snapshot]
    return [[ChartLine(f"item {at}: {name}", own[name])] for at, own in traces for name in text.in_order(own)[:1]]


def live_charts(scene: Scene) -> tuple[str, str]:
    return "".join(charts.charts(_curves(scene))), ""


def as_html(scene: Scene) -> str:
    own = parts(scene)
    return h.panel(own.status + own.subtitle, own.cores, charts.saved(_curves(scene)), own.remarks)
