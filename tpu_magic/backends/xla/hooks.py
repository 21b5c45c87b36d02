"""Installs the hooks, and follows the batches that torch_xla prefetches."""

from collections.abc import Callable, Iterator
from typing import Any

from tpu_magic.backends.xla import collective_hooks, device_hooks
from tpu_magic.backends.xla.advice import Advisor
from tpu_magic.backends.xla.executions import Executions
from tpu_magic.backends.xla.native import native
from tpu_magic.patching import Feature, wrap
from tpu_magic.worker.hooks import begin_pass, count_batch, fetch_batch, install_step_hooks
from tpu_magic.worker.seat import Seat, current


def install() -> None:
    install_step_hooks(_after_step)
    device_hooks.install()
    collective_hooks.install()
    wrap("torch_xla.distributed.parallel_loader:ParallelLoader.__init__", _start_prefetching, Feature.TRAINING)
    wrap("torch_xla.distributed.parallel_loader:ParallelLoader.next_item", _next_from_device, Feature.TRAINING)


def _after_step(seat: Seat, optimizer: Any) -> None:
    seat.state(Executions).after_step()
    seat.state(Advisor).after_step(optimizer)
    if native._get_use_eager_mode():
        seat.scalars.release()


class _CatchingLoader:
    """torch_xla's prefetching thread only prints an exception, and the epoch then ends early."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.error: BaseException | None = None

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self._loader
        except GeneratorExit:
            raise
        except BaseException as error:
            self.error = error


def _start_prefetching(start: Callable[..., None], self: Any, cpu_loader: Any, *args: Any, **kwargs: Any) -> None:
    begin_pass(current(), cpu_loader)
    self._catching = _CatchingLoader(cpu_loader)
    start(self, self._catching, *args, **kwargs)


def _next_from_device(fetch: Callable[..., Any], self: Any, device: Any) -> Any:
    seat = current()
    batch = fetch_batch(seat, fetch, self, device)
    if batch is not None:
        count_batch(seat)
    elif self._catching.error:
        raise self._catching.error
    return batch
