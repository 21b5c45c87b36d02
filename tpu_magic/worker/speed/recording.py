"""Notes the operations of each graph while compiles keep coming, and warns once one cause has repeated.

Beside a compile, the noting costs nothing worth measuring. It stops after some graphs without one.
"""

import sys
from collections import defaultdict, deque
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.patching import unpatched
from tpu_magic.protocol import counters as c
from tpu_magic.protocol.frames import quoted, user_frame
from tpu_magic.worker.core import Core
from tpu_magic.worker.speed.buckets import Buckets
from tpu_magic.worker.speed.causes import Cause, Recorded, find_cause
from tpu_magic.worker.speed.flops import flops_of
from tpu_magic.worker.torch_patching.function_modes import switch

_QUIET_GRAPHS, _KEPT_GRAPHS, _WINDOW = 8, 8, 32
_MOST_OPERATIONS, _MOST_ITEMS = 200_000, 8
_NUMBERS = (int, float, bool)


def _described(value: Any, shapes: list[Any], constants: list[Any]) -> None:
    if isinstance(value, torch.Tensor):
        shapes.append(tuple(value.shape))
    elif type(value) in _NUMBERS:
        constants.append(value)
    elif type(value) is slice:
        constants += [end if type(end) is int else "" for end in (value.start, value.stop)]
    elif isinstance(value, list | tuple):
        for item in value[:_MOST_ITEMS]:
            _described(item, shapes, constants)


def _is_in_generate() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_filename.endswith("transformers/generation/utils.py"):
        frame = frame.f_back
    return frame is not None


class Recompiles(TorchFunctionMode):
    """Records the calls of one core's thread during one cell. The backend says where each graph ends."""

    def __init__(self, core: Core) -> None:
        super().__init__()
        self._core = core
        self._calls: list[Recorded] = []
        self._earlier: deque[list[Recorded]] = deque(maxlen=_KEPT_GRAPHS)
        self._causes: dict[Any, deque[tuple[int, Cause]]] = defaultdict(deque)
        self._graphs = self._compiled_at = self._flops = 0
        self._compiles = core.runtime.started_compiles()
        self._is_on = self._is_whole_step = self.is_over = self.has_warned = False

    def start(self) -> None:
        self._is_on = self._is_whole_step = not self.is_over
        switch(self, is_on=self._is_on)

    def stop(self) -> None:
        """Stops for good, at the cell's end or because torch.compile would compile anew for each switch."""
        self.is_over, self._is_on, self._calls = True, False, []
        self._earlier.clear()
        switch(self, is_on=False)

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        function, kwargs = unpatched(function), kwargs or {}
        result = function(*args, **kwargs)
        if not torch.compiler.is_compiling() and self._is_on and len(self._calls) < _MOST_OPERATIONS:
            if (name := getattr(function, "__name__", "")) != "__get__":
                self._core.fault_guard.call("recording the graph", self._note, name, args, kwargs, result)
        return result

    def _note(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        made = args[0] if name == "__setitem__" else result[0] if type(result) is tuple and result else result
        with torch._C.DisableTorchFunction():
            if not isinstance(made, torch.Tensor) or not self._core.runtime.is_on_device(made):
                return
            shapes: list[Any] = []
            constants: list[Any] = []
            for value in (*args, *kwargs.values()):
                _described(value, shapes, constants)
            self._flops += flops_of(name, args, made)
            frame = user_frame(sys._getframe())
            site = (frame.f_code, frame.f_lineno) if frame else None
            operation = (site, name, torch.is_grad_enabled())
            self._calls.append(Recorded(operation, tuple(shapes), tuple(constants), tuple(made.shape)))

    def after_step(self) -> None:
        if self._is_whole_step:
            self._core.slot[c.STEP_FLOPS] = min(self._flops, 2**62)
        self._flops, self._is_whole_step = 0, self._is_on

    def after_graph(self) -> None:
        if not self.is_over and self._core.slot[c.STAGE] == c.Stage.RUNNING:
            self._core.fault_guard.call("comparing the graphs", self._after_graph)

    def _after_graph(self) -> None:
        before, self._compiles = self._compiles, self._core.runtime.started_compiles()
        if not self._is_on and self._compiles == before:
            return
        calls, self._calls = self._calls, []
        self._graphs += bool(calls) or not self._is_on
        if self._compiles > before:
            self._compiled_at = self._graphs
            # An optimizer that reads values has a graph for each of its weights, and a warning of its own.
            if calls and not self._core.slot[c.IN_STEP] and (cause := find_cause(calls, self._earlier)):
                self._count(cause)
            self._earlier += [calls] if calls else []
        self._is_on = not self.has_warned and self._graphs - self._compiled_at < _QUIET_GRAPHS
        self._is_whole_step &= self._is_on
        switch(self, is_on=self._is_on)

    def _count(self, cause: Cause) -> None:
        recent = self._causes[cause.key]
        recent.append((self._graphs, cause))
        while recent[0][0] <= self._graphs - _WINDOW:
            recent.popleft()
        if len(recent) >= max(own.allowed(is_bucketed=self._core.state(Buckets).has_padded) for _, own in recent):
            self._warn([own for _, own in recent])

    def explain(self) -> bool:
        """Warns of the commonest cause so far, since compiles keep coming. Returns whether one is known."""
        if not self.has_warned and self._causes and self._core.is_own_thread():
            self._warn([own for _, own in max(self._causes.values(), key=len)])
        return self.has_warned

    def _warn(self, causes: list[Cause]) -> None:
        core, cause, self.has_warned = self._core, causes[-1], True
        message, fix = cause.worded(causes, is_in_generate=_is_in_generate(), has_masks=core.state(Buckets).could_help)
        code, line = cause.site or (None, 0)
        site = core.cell.sources.frame(code.co_filename, line, code.co_name) if code else None
        core.warn(finding("recompilation", message + quoted(site), fix=fix, cores=[core.rank]))
