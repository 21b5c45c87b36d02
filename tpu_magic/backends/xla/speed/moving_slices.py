"""Keeps a slice that moves from graph to graph, such as `data[i : i + b]`, from needing a compile each time.

XLA takes a slice's ends as constants. Once a line's slice has moved, its values are gathered by indexes, which are
data. The result stays a view of its tensor, so that a change in place to either still shows in the other.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch

from tpu_magic.backends.xla.native import native, unwatched
from tpu_magic.backends.xla.speed.graphs import Graphs
from tpu_magic.protocol.frames import is_ours
from tpu_magic.worker.core import Core, current
from tpu_magic.worker.torch_patching.operators import is_computing, override

_MOST_LINES = 4096


def install() -> None:
    override("slice.Tensor", _slice)
    override("select.int", _select)


def _slice(
    original: Callable[..., Any], x: Any, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Any:
    view = original(x, dim, start, end, step)
    if type(start) is int and not x.requires_grad and is_computing(x) and 0 < view.shape[dim] < x.shape[dim]:
        _follow(view, x, dim, range(x.shape[dim])[start:end:step])
    return view


def _select(original: Callable[..., Any], x: Any, dim: int, index: Any) -> Any:
    view = original(x, dim, index)
    if type(index) is int and not x.requires_grad and is_computing(x):
        _follow(view, x, dim, range(x.shape[dim])[index:][:1])
    return view


def _follow(view: Any, x: Any, dim: int, places: range) -> None:
    core = current()
    if core.is_own_thread():
        core.fault_guard.call("following a slice", core.state(MovingSlices).follow, view, x, dim, places)


class MovingSlices:
    """Knows, for one core during one cell, the lines whose slices move."""

    def __init__(self, core: Core) -> None:
        self._graphs = core.state(Graphs)
        # By line: the graph in which it last ran, and where its first slice in that graph began.
        self._starts: dict[Any, tuple[int, int]] = {}
        self._moving: set[Any] = set()

    def follow(self, view: Any, x: Any, dim: int, places: range) -> None:
        frame = sys._getframe()
        while frame.f_back and is_ours(frame.f_code.co_filename):
            frame = frame.f_back
        if (line := (frame.f_code, frame.f_lasti, dim, x.shape[dim])) not in self._moving:
            # A loop over time steps moves within one graph, and does the same in the next.
            graph, start = self._starts.get(line, (-1, places.start))
            if graph != self._graphs.count and len(self._starts) < _MOST_LINES:
                self._starts[line] = self._graphs.count, places.start
            if graph == self._graphs.count or start == places.start:
                return
            self._moving.add(line)
        indexes = torch.arange(places.start, places.stop, places.step, dtype=torch.int32, device="cpu")
        (indexes,) = unwatched.upload([indexes], [str(x.device)])
        with torch._C._AutoDispatchBelowAutograd():
            native._replace_xla_tensor(view, x.index_select(dim, indexes).reshape(view.shape))
