"""Defines the `tpu` object. The kernel imports this too, so torch is imported only inside a run."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tpu_magic.protocol import counters as c
from tpu_magic.units import parse_duration

if TYPE_CHECKING:
    from tpu_magic.worker.core import Core


class _OutsideRun(RuntimeError, AttributeError):
    """Says that `tpu` was used outside a run.

    It is also an AttributeError, so that tab completion and variable inspectors get past the properties.
    """


def _core(feature: str) -> Core:
    from tpu_magic.worker.core import current, local_cores

    if not local_cores():
        raise _OutsideRun(f"tpu.{feature} works only inside a run. Put %%tpu_train at the top of the cell.")
    return current()


class Tpu:
    """This core's view of the run. Using it is optional."""

    def __repr__(self) -> str:
        return "<tpu_magic.tpu>"

    def __reduce__(self) -> str:
        return "tpu"

    @property
    def device(self) -> Any:
        """This core's torch.device."""
        return _core("device").runtime.device()

    @property
    def rank(self) -> int:
        return _core("rank").rank

    @property
    def world_size(self) -> int:
        return _core("world_size").world_size

    @property
    def is_master(self) -> bool:
        return _core("is_master").rank == 0

    @property
    def attempt(self) -> int:
        """1 at first, and one more with each retry."""
        return _core("attempt").job.attempt

    def replicate(self, model: Any) -> Any:
        """Moves the model to this core's device and gives it core 0's weights. Call it on every core."""
        core = _core("replicate")
        from tpu_magic.worker.checks.replicas import Replicated

        core.lasting_state(Replicated).append(weakref.ref(core.runtime.replicate(model, core.world_size)))
        return model

    def loader(
        self, dataset: Any, batch_size: int | None = None, shuffle: bool = False, **dataloader_options: Any
    ) -> Any:
        """This core's share of the data, prefetched to the device, in the same number of batches on all.

        It takes a dataset or a stream, and `batch_size` is one core's. It also takes a DataLoader, whose own
        `batch_size` is that of all cores together. Beside DataLoader's options there are `steps`, the batches in one
        pass, and under SPMD `input_sharding`.
        """
        core = _core("loader")
        from tpu_magic.worker.training.loader import make_loader

        return make_loader(core, dataset, batch_size, shuffle, dataloader_options)

    def step(self, optimizer: Any, clip: float | None = None) -> None:
        """Averages the gradients, clips their norm, steps, zeroes them and ends the graph. Call it on every core."""
        core = _core("step")
        from tpu_magic.worker.training.step import Stepper

        core.lasting_state(Stepper).step(optimizer, clip)

    def epochs(
        self,
        count: int,
        /,
        *,
        key: Any = None,
        maximize: str | None = None,
        minimize: str | None = None,
        stop_after: int | None = None,
        trainable_only: bool = False,
        **stateful: Any,
    ) -> Iterator[int]:
        """Resumes, yields each epoch that is left, and checkpoints after it. Call it on every core.

        `key` names a series, such as a fold. `maximize` or `minimize` names a value given to `tpu.log`: the best
        epoch is loaded at the end, and `stop_after` epochs with no gain end the loop. With `trainable_only`,
        frozen weights are not saved.
        """
        core = _core("epochs")
        from tpu_magic.worker.checkpointing.epochs import Epochs, criterion

        best = criterion(maximize, minimize, stop_after)
        return Epochs(core, count, best, stop_after, stateful).run(key, trainable_only)

    def predict(self, function: Any, dataset: Any, batch_size: int, **loader_options: Any) -> Any:
        """The outputs for every sample, in the dataset's order, on the CPU. Call it on every core.

        A model gets a tuple's first item or a dict's keywords. Any other function gets the batch. The models that it
        uses are in eval mode.
        """
        core = _core("predict")
        from tpu_magic.worker.training.predict import predict

        return predict(core, function, dataset, batch_size, loader_options)

    def log(self, /, **scalars: Any) -> None:
        """Plots numbers or one-element tensors against the step, without waiting for the device."""
        core = _core("log")
        for name, value in scalars.items():
            core.scalars.log(name, value)

    def gather(self, value: Any) -> list[Any]:
        """Every core's value, on the CPU, in rank order. Call it on every core."""
        core = _core("gather")
        from tpu_magic.worker.training.step import gather

        return gather(core, "tpu.gather", value)

    def checkpoint(self, position: Any, **stateful: Any) -> None:
        """Saves the objects, the position, and every core's random state and data order. Call it on every core."""
        core = _core("checkpoint")
        from tpu_magic.worker.checkpointing.checkpoint import Checkpoints

        core.state(Checkpoints).save(position, stateful)

    def resume(self, /, **stateful: Any) -> Any:
        """Restores the objects in place, and returns the saved position, or 0. Call it on every core."""
        core = _core("resume")
        from tpu_magic.worker.checkpointing.checkpoint import Checkpoints

        return core.state(Checkpoints).resume(stateful)

    @contextlib.contextmanager
    def patience(self, duration: str | float) -> Iterator[None]:
        """The block may be silent for this long (90, '90s', '5m', '8h') without counting as a hang."""
        slot = _core("patience").slot
        outer = slot[c.PATIENCE_MS]
        slot[c.PATIENCE_MS] = max(outer, int(parse_duration(duration) * 1000))
        slot[c.TICKS] += 1
        try:
            yield
        finally:
            slot[c.TICKS] += 1
            slot[c.PATIENCE_MS] = outer


tpu = Tpu()
