"""`tpu.predict`. Every batch is full, so that all of them share one graph."""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import DataLoader

from tpu_magic.transfer.models import is_model, unwrapped
from tpu_magic.transfer.places import places_in
from tpu_magic.worker.gather import gather
from tpu_magic.worker.loader import is_indexed, positive, whole_batch
from tpu_magic.worker.outputs import joined, rows_of
from tpu_magic.worker.replicas import Replicated
from tpu_magic.worker.seat import Seat

_SEARCHED = 20_000
_LABELS = ("y", "label", "labels", "target", "targets")


def predict(seat: Seat, function: Any, dataset: Any, batch_size: Any, options: dict[str, Any]) -> Any:
    _check(seat, function, dataset, options)
    batch_size = whole_batch(
        seat, positive(batch_size, "tpu.predict needs the samples in one core's batch, such as 64")
    )
    count = len(dataset)
    each = math.ceil(count / (batch_size * seat.world_size)) * batch_size
    first = seat.rank * each
    indexes = [min(index, count - 1) for index in range(first, first + each)]
    options.setdefault("generator", torch.Generator())  # or it would draw from the one that training uses
    sharding = options.pop("input_sharding", None)
    batches = seat.runtime.prefetching(DataLoader(dataset, batch_size, sampler=indexes, **options), sharding)

    # A function may call any model. One that is garbage may be gone on some cores, so they go by their number.
    models = [function] if is_model(function) else [reference() for reference in seat.state(Replicated)]
    _take_buffers_of_core_0(seat, models)
    parts, call = [], _with_a_batch(function)
    with torch.no_grad(), _evaluating(_models_used_by(function, models)):
        outputs = (rows_of(call(batch), batch_size, lambda rows: rows) for batch in batches)
        # One behind, so that the device has a batch to work on while the last is fetched.
        for at, (output, _) in enumerate(itertools.pairwise(itertools.chain(outputs, [None]))):
            seat.runtime.sync()
            if (real := min(batch_size, count - first - at * batch_size)) > 0:
                parts.append(rows_of(output, batch_size, lambda rows, real=real: _on_the_host(rows)[:real]))  # type: ignore[misc]
    return joined([part for core in gather(seat, "tpu.predict", [joined(parts)] if parts else []) for part in core])


def _check(seat: Seat, function: Any, dataset: Any, options: dict[str, Any]) -> None:
    if not callable(function):
        raise TypeError(f"tpu.predict takes a model or a function first, not a {type(function).__name__}.")
    if not is_indexed(dataset):
        hint = "Pass its `.dataset`" if isinstance(dataset, DataLoader) else "Make a list of it"
        raise TypeError(f"tpu.predict needs a length and indexing, not a {type(dataset).__name__}. {hint}.")
    if not len(dataset):
        raise ValueError("tpu.predict was given no samples: the dataset is empty.")
    for name in ("shuffle", "sampler", "batch_sampler", "drop_last", "steps"):
        if options.pop(name, None):
            raise ValueError(f"tpu.predict gives every sample once, in the dataset's order. Leave out `{name}`.")
    if is_model(function) and not all(map(seat.runtime.is_on_device, function.parameters())):
        raise ValueError("The model is on the CPU. Call tpu.replicate(model) before tpu.predict.")


def _on_the_host(rows: Any) -> Any:
    return rows.detach().cpu() if isinstance(rows, torch.Tensor) else rows


def _with_a_batch(function: Any) -> Callable[[Any], Any]:
    def call_the_model(batch: Any) -> Any:
        if isinstance(batch, Mapping):
            return function(**batch)
        if not isinstance(batch, list | tuple):
            return function(batch)
        _refuse_to_drop_an_input(function, batch)
        return call_the_model(batch[0])

    return call_the_model if is_model(function) else function


def _refuse_to_drop_an_input(model: Any, batch: Any) -> None:
    """A batch of two, whose second item has one value a sample, is an input and its label."""
    parameters = inspect.signature(unwrapped(model).forward).parameters.values()
    names = [own.name for own in parameters if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
    if len(batch) < 2 or len(names) < 2 or names[1] in _LABELS:
        return
    if len(batch) > 2 or getattr(batch[1], "ndim", 0) > 1:
        call = f"lambda batch: model(batch[0], {names[1]}=batch[1])"
        raise TypeError(
            f"Each batch has {len(batch)} items, and the model also takes `{names[1]}`, but a model gets only "
            f"the first. Pass a function that says which are inputs, such as `tpu.predict({call}, ...)`."
        )


def _models_used_by(function: Any, replicated: list[Any]) -> list[Any]:
    held = [] if is_model(function) else places_in([function], lambda _: False, _SEARCHED, with_globals=True)
    values: list[Any] = [
        *replicated,
        getattr(function, "__self__", None),
        *getattr(function, "args", ()),
        *(value for _, value in held),
    ]
    values += [part for value in values if type(value) in (list, tuple) and len(value) < 100 for part in value]
    return list(filter(is_model, values))


@contextlib.contextmanager
def _evaluating(models: list[Any]) -> Iterator[None]:
    modes = [(layer, layer.training) for model in models for layer in model.modules()]
    for model in models:
        model.eval()
    try:
        yield
    finally:
        for layer, is_training in modes:
            layer.training = is_training


def _take_buffers_of_core_0(seat: Seat, models: list[Any]) -> None:
    """Each core's batch norm has statistics of its own, and core 0's come back. On the host, this needs no graph."""
    seat.runtime.sync()
    if seat.world_size == 1:
        return
    own = {(at, name): b for at, model in enumerate(models) if model is not None for name, b in model.named_buffers()}
    first = gather(seat, "tpu.predict", own if seat.rank == 0 else None)[0]
    for key in own.keys() & first.keys() if seat.rank else ():
        own[key].data = first[key].to(own[key].device)
