"""Makes accelerate see the end of a loader when the cell gets there, and not when the prefetching thread does.

Left alone, `gather_for_metrics` keeps the samples that pad the last batch or cuts an earlier one, and cores
that accumulate gradients disagree about when to reduce them.
"""

import copy
import sys
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any


class _Unheard:
    """Takes the place of the gradient state for the prefetching thread."""

    def _add_dataloader(self, _: Any) -> None: ...

    def _remove_dataloader(self, _: Any) -> None: ...


class _Pass:
    """The prefetching thread reads from it, and accelerate asks it about the batch that the cell has."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self._ahead: deque[tuple[bool, int]] = deque()
        self.end_of_dataloader, self.remainder = False, -1

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for batch in self._loader:
            self._ahead.append((self._loader.end_of_dataloader, self._loader.remainder))
            yield batch

    def follow(self, prefetched: Iterator[Any], state: Any) -> Iterator[Any]:
        state._add_dataloader(self)
        try:
            for batch in prefetched:
                self.end_of_dataloader, self.remainder = self._ahead.popleft()
                yield batch
        finally:
            state._remove_dataloader(self)


def in_step_with_the_cell(iterate: Callable[[Any], Iterator[Any]], wrapper: Any) -> Iterator[Any]:
    if not all(hasattr(wrapper._loader, name) for name in ("gradient_state", "end_of_dataloader", "remainder")):
        return iterate(wrapper)
    wrapper._loader.gradient_state = _Unheard()
    twin = copy.copy(wrapper)
    twin._loader = this_pass = _Pass(wrapper._loader)
    return this_pass.follow(iterate(twin), sys.modules["accelerate.state"].GradientState())
