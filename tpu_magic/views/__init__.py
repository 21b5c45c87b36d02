"""Draws runs as HTML, text and widgets. This runs in the kernel, or in the `tpu-magic` command.

Views see only snapshots, runs, records and diagnoses. A run hands a `Scene` (`scene.py`) to a `Screen` (`screen.py`)
for each drawing. `screen_for` in `live/screens.py` chooses the screen: the live widget, plain lines with a static
summary where nobody watches, or plain lines alone in a terminal.

- `dashboard.py` puts the HTML together from `core_table.py`, `charts.py` with its `plot.py`, and `html.py`.
- `map_table.py` does the same for a map, and `text.py` has the words that HTML and plain lines share.
- `live/` has the widgets of the running dashboard, and lets clicks reach the kernel while the cell blocks.
- `history.py` and `bug_report.py` show past runs, `checklist.py` the steps of setup, and `estimate.py` an estimate.

Start with `scene.py` and `screen.py`, and then read `dashboard.py`.
"""
