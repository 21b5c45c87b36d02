"""Provides a Matplotlib backend whose `plt.show()` draws in the notebook."""

from typing import Any

from matplotlib.backends.backend_agg import FigureCanvasAgg

from tpu_magic.worker.core import local_cores
from tpu_magic.worker.reporting.output import display

FigureCanvas = FigureCanvasAgg


def show(*_: Any, **__: Any) -> None:
    from matplotlib import pyplot

    if local_cores():  # a program that the cell starts inherits the backend, but has no notebook
        display(*map(pyplot.figure, pyplot.get_fignums()))
    pyplot.close("all")
