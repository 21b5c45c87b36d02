"""Ends the lazy graph by itself: after a step, and before the host reads a value.

A step only marks the graph as due. It ends when the next batch, model call, backward pass or read comes, so that
`zero_grad`, a moving average and running sums are part of the step's one graph.
"""

from typing import Any

import torch_xla.core.xla_model as xm

from tpu_magic.backends.xla.native import native
from tpu_magic.protocol import counters as c
from tpu_magic.worker.core import Core
from tpu_magic.worker.training.prefetch import Prefetcher


class Graphs:
    """Decides where the graphs of one cell end."""

    def __init__(self, core: Core) -> None:
        self._core = core
        # Since the graph began: whether there was a backward pass or a step, and the models called without gradients.
        self._is_due = False
        self._evaluated: set[int] = set()

    def _end(self) -> bool:
        """Ends the graph and returns True, but only on the cell's thread: another would cut graphs at random."""
        if not self._core.is_own_thread() or self._core.slot[c.STAGE] != c.Stage.RUNNING:
            return False
        # A sync reseeds the device. Dropout that is repeated for a backward pass must not depend on where graphs end.
        state = xm.get_rng_state()
        native._xla_step_marker(native._xla_get_default_device(), [], wait=False, reset_scope=False)
        xm.set_rng_state(state)
        return True

    def after_sync(self) -> None:
        self._is_due = False
        self._evaluated.clear()

    def mark_as_due(self) -> None:
        """Lets the graph end at the next chance. It is called after a step, and after a backward pass."""
        self._is_due = True

    def before_backward(self) -> None:
        if self._is_due:
            self._end()

    def before_batch(self) -> None:
        if self._is_due or self._evaluated:
            self._end()

    def before_call(self, model: Any, *, has_gradients: bool) -> None:
        if self._is_due or id(model) in self._evaluated:
            self._end()
        if not has_gradients:
            self._evaluated.add(id(model))

    def before_read(self, *, is_pending: bool) -> bool:
        """Ends the graph before a pending value is read, or it would be computed twice. Returns whether it did."""
        if has_ended := is_pending and self._end():
            self._core.lasting_state(Prefetcher).load_ahead()
        return has_ended
