"""Pieces of HTML. Text inherits the page's colour and fills are translucent, so any theme works.

Each function escapes the plain text that it is given; arguments named `html` are markup.
"""

import re
from collections.abc import Iterable, Sequence
from html import escape

from tpu_magic.diagnosis.catalogue import Diagnosis

BLUE, GREEN, AMBER, RED, PURPLE, GREY = "#3b82f6", "#16a34a", "#d97706", "#ef4444", "#a855f7", "#888888"
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_MONOSPACE = "font-family:var(--jp-code-font-family,monospace);font-size:12px"


def plain(text: object) -> str:
    # Jupyter typesets what stands between two dollar signs, unless they are in different elements.
    return escape(_COLOUR_CODE.sub("", str(text))).replace("$", "<span>$</span>")


def faint(text: str) -> str:
    return f'<span style="opacity:.65">{plain(text)}</span>'


def panel(*html: str) -> str:
    return (
        '<div class="tpu-magic tex2jax_ignore mathjax_ignore" style="font:13px/1.5 system-ui,sans-serif;'
        "font-variant-numeric:tabular-nums;max-width:900px;padding:10px 14px;box-sizing:border-box;"
        "border:1px solid rgba(128,128,128,.3);border-radius:8px;display:grid;gap:8px;"
        f'grid-template-columns:minmax(0,1fr)">{"".join(html)}</div>'
    )


def pill(text: str, colour: str) -> str:
    return (
        f'<b style="padding:2px 10px;border-radius:10px;background:{colour}26;border:1px solid {colour};'
        f'white-space:nowrap">{plain(text)}</b>'
    )


def dot(text: str, colour: str) -> str:
    return f'<span style="color:{colour}">&#9679;</span> {plain(text)}'


def row(*html: str, gap: int = 10) -> str:
    items = "".join(f"<div>{item}</div>" for item in html if item)
    return f'<div style="display:flex;flex-wrap:wrap;align-items:center;gap:6px {gap}px">{items}</div>' if items else ""


def meter(share: float, colour: str, width: int = 110) -> str:
    return (
        f'<span style="display:inline-block;width:{width}px;height:6px;border-radius:3px;vertical-align:middle;'
        'background:rgba(128,128,128,.25);overflow:hidden"><span style="display:block;height:6px;'
        f'width:{min(1, max(0, share)):.1%};background:{colour}"></span></span>'
    )


def code(text: str) -> str:
    return (
        f'<pre style="{_MONOSPACE};margin:2px 0;padding:0;white-space:pre-wrap;overflow-wrap:anywhere;'
        f'background:none;color:inherit;line-height:1.4">{plain(text)}</pre>'
    )


def folded(title: str, text: str, unfolded: bool = False) -> str:
    summary = f'<summary style="cursor:pointer;display:list-item">{plain(title)}</summary>'
    return f"<details{' open' if unfolded else ''}>{summary}{code(text)}</details>"


def box(colour: str, *html: str) -> str:
    return (
        f'<div style="border-left:3px solid {colour};background:{colour}1a;padding:6px 10px;border-radius:4px;'
        f'overflow-wrap:anywhere">{"".join(html)}</div>'
    )


def prose(text: str) -> str:
    """Our own words, in which backticks mark what can be pasted."""
    parts = plain(text).split("`")
    style = f"{_MONOSPACE};background:rgba(128,128,128,.18);color:inherit;padding:0 3px;border-radius:3px"
    return "".join(f'<code style="{style}">{part}</code>' if i % 2 else part for i, part in enumerate(parts))


def diagnosis_box(diagnosis: Diagnosis, colour: str, *html: str) -> str:
    headline, _, lines = diagnosis.message.partition("\n")
    return box(
        colour,
        f"<div><b>{plain(diagnosis.code)}</b>: {plain(headline)}</div>",
        code(lines) if lines else "",
        f"<div>Fix: {prose(diagnosis.fix)}</div>",
        *html,
    )


def table(headers: Sequence[str], html_rows: Iterable[Sequence[str]], right: Iterable[str] = ()) -> str:
    """Columns whose header is in `right` are aligned to the right."""
    aligned = ["right" if header in set(right) else "left" for header in headers]

    def cells(tag: str, html: Sequence[str], style: str) -> str:
        return "".join(
            f'<{tag} style="text-align:{side};padding:1px 14px 1px 0;border:none;white-space:nowrap;{style}">'
            f"{content}</{tag}>"
            for side, content in zip(aligned, html, strict=True)
        )

    head = cells("th", [plain(header) for header in headers], "font-weight:400;opacity:.65;font-size:11px")
    body = "".join(f'<tr style="background:none">{cells("td", html, "")}</tr>' for html in html_rows)
    return (
        '<div style="overflow-x:auto"><table style="border-collapse:collapse;margin:0;font:inherit;color:inherit;'
        f'table-layout:auto;border:none"><tr style="background:none">{head}</tr>{body}</table></div>'
    )
