"""Past runs, as text and as HTML."""

from tpu_magic.record.compare import differences, last_good_before
from tpu_magic.record.store import Record
from tpu_magic.units import counted, duration, size
from tpu_magic.views import html as h
from tpu_magic.views.chart import chart
from tpu_magic.views.dashboard import STATUS_COLOURS, charts
from tpu_magic.views.text import number
from tpu_magic.watch.curves import thinned

_COLUMNS = ("Run", "Status", "Of", "Time", "Steps", "Loss", "Diagnosis")
_COLOURS = {**STATUS_COLOURS, "running": h.BLUE, "killed": h.RED}
_LOG_LINES = 30
_LONGEST_LINE = 1000

Bundle = dict[str, str]


def _row(record: Record) -> list[str]:
    if record.damage:
        return [record.id, record.status, "", "", "", "", record.damage]
    loss = number(points[-1][1]) if (points := record.metrics.get("loss")) else ""
    code = record.diagnosis.code if record.diagnosis else ""
    return [record.id, record.status, record.label, duration(record.elapsed), f"{record.steps:,}", loss, code]


def table(records: list[Record]) -> Bundle:
    if not records:
        return {"text/plain": "No runs are recorded here yet."}
    rows = [_row(record) for record in records]
    widths = [max(map(len, column)) for column in zip(_COLUMNS, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (_COLUMNS, *rows))
    cells = [[h.plain(row[0]), h.dot(row[1], _COLOURS.get(row[1], h.GREY)), *map(h.plain, row[2:])] for row in rows]
    html = h.panel(
        h.table(_COLUMNS, cells, right=("Time", "Steps", "Loss")), h.faint("%tpu_runs ID shows one in full.")
    )
    return {"text/plain": "\n".join(lines), "text/html": html}


def headline(record: Record) -> str:
    after = f"after {duration(record.elapsed)} and {counted(record.steps, 'step')}"
    if record.status != "killed":
        status = "is still running" if record.status == "running" else record.status
        return f"Run {record.id} ({record.label}) {status} {after}, on {record.settings.get('cores')}."
    text = f"Run {record.id} ({record.label}) did not finish: its kernel was killed or restarted {after}."
    if record.memory and record.ram:
        free, limit = record.memory["available"], record.memory["limit"]
        text += f" It was using {size(record.ram[-1][1])} of RAM, with {size(free)} free"
        text += ", so RAM probably ran out." if free < limit / 10 else "."
    return text + (f" It was hung at the time ({record.diagnosis.code})." if record.diagnosis else "")


def environment(record: Record) -> str:
    return "\n".join(f"{name}: {value}" for name, value in {**record.versions, **record.settings}.items())


def sections(record: Record, records: list[Record]) -> dict[str, str]:
    """All that there is to say beside the diagnosis and the code, by title."""
    good = last_good_before(record, records)
    cores = (
        f"core {rank}: {phase}, {counted(steps, 'step')}, peak RAM {size(ram)}"
        for rank, steps, ram, phase in record.cores
    )
    found = {
        f"Changes since the last good run, {good and good.id}": differences(good, record) if good else "",
        "Stacks": (record.diagnosis.details if record.diagnosis else "") or record.stacks,
        "Cores": "\n".join(cores),
        "Timeline": "\n".join(f"{at:8.1f} s  {text}" for at, text in record.timeline),
        "Environment": environment(record),
        **{f"End of the log of {who}": tail for who, tail in record.log_tails(_LOG_LINES).items()},
    }
    return {title: text for title, text in found.items() if text}


def shortened(text: str) -> str:
    return "\n".join(line[:_LONGEST_LINE] for line in text.split("\n"))


def in_full(record: Record, records: list[Record]) -> Bundle:
    parts = {**sections(record, records), "Code": "\n\n".join([*record.definitions.values(), record.source])}
    parts = {title: shortened(text) for title, text in parts.items()}
    diagnoses = [record.diagnosis] if record.diagnosis else []
    curves = [
        f"{name}: {number(points[0][1])} at step {points[0][0]}, {number(points[-1][1])} at step {points[-1][0]}"
        for name, points in record.metrics.items()
        if points
    ]
    text = [headline(record), *record.summary, *curves, *map(str, diagnoses + record.warnings)]
    text += [f"\n{title}:\n{body}" for title, body in parts.items()]
    html = h.panel(
        h.row(h.pill(record.status.capitalize(), _COLOURS.get(record.status, h.GREY)), h.plain(headline(record))),
        *(h.diagnosis_box(diagnosis, h.RED) for diagnosis in diagnoses),
        *(h.diagnosis_box(warning, h.AMBER) for warning in record.warnings),
        charts({name: thinned(points, 280) for name, points in record.metrics.items()}),
        chart("RAM", record.ram, h.GREEN, h.RED, "second", size) if record.ram else "",
        *(f"<div>{h.plain(fact)}</div>" for fact in record.summary),
        "<div>"
        + "".join(h.folded(title, body, title.startswith("Changes")) for title, body in parts.items())
        + "</div>",
    )
    return {"text/plain": "\n".join(text), "text/html": html}
