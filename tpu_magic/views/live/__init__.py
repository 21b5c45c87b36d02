"""Holds the screens of a Jupyter kernel, and the widgets of the live dashboard. This runs in the kernel.

Only the widgets that come with ipywidgets are used, so that it also works with Colab's ipywidgets 7. Two rules keep the
page still. A redraw replaces the text of one widget, so whatever changes at another pace has a widget of its own. And
all that stands above the charts has a fixed height.

- `screens.py` chooses the screen, and draws each scene on it.
- `panel.py` is the dashboard's column of widgets, and `chart_grid.py` the charts in it. `widget_set.py` makes both.
- `message_pump.py` lets clicks and typed lines reach the kernel while the cell blocks.
- `reloads.py` serves pages that are loaded during a run or after it.

Start with `screens.py`, and then read `panel.py`.
"""
