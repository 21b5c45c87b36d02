"""Shows past runs, as text and as HTML."""

import string
from pathlib import PurePath

from tpu_magic.protocol.chart_data import Trace
from tpu_magic.record.index import differences, last_good_before
from tpu_magic.record.store import Record
from tpu_magic.units import counted, duration, size
from tpu_magic.views import charts
from tpu_magic.views import html as h
from tpu_magic.views.charts import ChartLine, chart
from tpu_magic.views.dashboard import STATUS_COLOURS
from tpu_magic.views.text import in_order, latest, number

_COLUMNS = (
    *(h.Column("Run", 168), h.Column("Status", 88), h.Column("Name", 130), h.Column("Time", 80, "right")),
    *(h.Column("Steps", 64, "right"), h.Column("Outcome", 240, grows=True)),
)
_COLOURS = {**STATUS_COLOURS, "running": h.BLUE, "killed": h.RED}
_LOG_LINES = 30
_LONGEST_LINE = 1000

Bundle = dict[str, str]


def _row(record: Record, with_notebook: bool) -> list[str]:
    if record.damage:
        return [record.id, record.status, "", "", "", record.damage]
    names = [record.name, record.label, PurePath(record.notebook).name if with_notebook else ""]
    outcome = [record.diagnosis.code] if record.diagnosis else []
    figures = [duration(record.elapsed), f"{record.steps:,}", ", ".join(outcome + latest(record.traces, 4))]
    return [record.id, record.status, ", ".join(filter(None, names)), *figures]


def _tables(rows: list[list[str]]) -> tuple[str, str]:
    titles = [column.title for column in _COLUMNS]
    widths = [max(map(len, column)) for column in zip(titles, *rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in (titles, *rows))
    cells = [[h.plain(row[0]), h.dot(row[1], _COLOURS.get(row[1], h.GREY)), *map(h.plain, row[2:])] for row in rows]
    return "\n".join(lines), h.wrapping_table(_COLUMNS, cells)


def table(records: list[Record], others: int) -> Bundle:
    """Lists the runs. `others` counts the runs of other notebooks that are left out."""
    more = f"`%tpu_runs --all` also lists {counted(others, 'run')} of other notebooks." if others else ""
    if not records:
        return {"text/plain": f"No runs are recorded here yet. {more}".strip()}
    with_notebook = len({record.notebook for record in records} - {""}) > 1
    plain, html = _tables([_row(record, with_notebook) for record in records])
    hint = h.prose(f"`%tpu_runs ID` shows one in full, and `%tpu_runs ID ID` compares two. {more}")
    return {"text/plain": f"{plain}\n{more}".strip(), "text/html": h.panel(html, hint)}


def comparison(records: list[Record]) -> Bundle:
    lettered = dict(zip(string.ascii_uppercase, records, strict=False))
    rows = [_row(record, False) for record in records]
    for letter, row in zip(lettered, rows, strict=True):
        row[2] = f"{letter}: {row[2]}"
    plain, html = _tables(rows)
    groups: dict[tuple[str, str], list[ChartLine]] = {}
    for name in in_order({name: None for record in records for name in record.traces}):
        for pen, (letter, record) in enumerate(lettered.items()):
            if trace := record.traces.get(name):
                groups.setdefault((name, trace.axis), []).append(ChartLine(f"{letter}: {name}", trace, pen))
    finals = (", ".join(f"{line.name} {number(line.trace.last)}" for line in group) for group in groups.values())
    changes = {
        f"From A to {letter}": shortened(differences(records[0], lettered[letter])) for letter in list(lettered)[1:]
    }
    return {
        "text/plain": "\n".join([plain, "", *finals, *(f"\n{title}:\n{body}" for title, body in changes.items())]),
        "text/html": h.panel(
            html, charts.saved(list(groups.values())), *(h.folded(title, body, True) for title, body in changes.items())
        ),
    }


def saved_charts(record: Record) -> str:
    ram = chart([ChartLine("RAM", Trace.of(record.ram, "second"))], is_saved=True, label=size) if record.ram else ""
    return charts.saved(charts.grouped(record.traces, len(record.cores)), record.marks, ram)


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


def sections(
    record: Record, records: list[Record], *, with_numbers: bool = True, with_output: bool = True
) -> dict[str, str]:
    """Returns, by title, all that there is to say of a run beside its diagnosis and its code."""
    good = last_good_before(record, records)
    changes = differences(good, record, with_numbers=with_numbers) if good else ""
    tails = record.log_tails(_LOG_LINES)
    cores = (
        f"core {rank}: {phase}, {counted(steps, 'step')}, peak RAM {size(ram)}"
        for rank, steps, ram, phase in record.cores
    )
    found = {
        f"Changes since the last good run, {good and good.id}": changes,
        "Stacks": (record.diagnosis.details if record.diagnosis else "") or record.stacks,
        "Cores": "\n".join(cores),
        "Timeline": "\n".join(f"{at:8.1f} s  {text}" for at, text in record.timeline),
        "Environment": environment(record),
        **{f"End of the log of {who}": tail for who, tail in tails.items() if with_output or who == "tpu_magic"},
    }
    return {title: text for title, text in found.items() if text}


def shortened(text: str) -> str:
    return "\n".join(line[:_LONGEST_LINE] for line in text.split("\n"))


def in_full(record: Record, records: list[Record]) -> Bundle:
    parts = {**sections(record, records), "Code": "\n\n".join([*record.definitions.values(), record.code])}
    parts = {title: shortened(text) for title, text in parts.items()}
    diagnoses = [record.diagnosis] if record.diagnosis else []
    ends = [
        f"{name}: {number(points[0][1])} at step {points[0][0]}, {number(points[-1][1])} at step {points[-1][0]}"
        for name, points in record.metrics.items()
        if points
    ]
    text = [headline(record), *record.summary, *ends, *map(str, diagnoses + record.warnings)]
    text += [f"\n{title}:\n{body}" for title, body in parts.items()]
    html = h.panel(
        h.row(h.pill(record.status.capitalize(), _COLOURS.get(record.status, h.GREY)), h.plain(headline(record))),
        *(h.diagnosis_box(diagnosis, h.RED) for diagnosis in diagnoses),
        *(h.diagnosis_box(warning, h.AMBER) for warning in record.warnings),
        saved_charts(record),
        "".join(f"<div>{h.prose(fact)}</div>" for fact in record.summary),
        "".join(h.folded(title, body, title.startswith("Changes")) for title, body in parts.items()),
    )
    return {"text/plain": "\n".join(text), "text/html": html}
