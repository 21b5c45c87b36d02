"""Implements `tpu.predict`.

The last batch is padded, and buffers and outputs are swapped on the host, so that one graph serves data of any length.
What a model returns for a batch may be a tensor, or tuples and mappings of them.
"""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader

from tpu_magic.transfer.models import is_model, unwrapped
from tpu_magic.transfer.places import places_in
from tpu_magic.worker.checks.replicas import Replicated
from tpu_magic.worker.core import Core
from tpu_magic.worker.training.loader import is_indexed, positive, whole_batch
from tpu_magic.worker.training.step import gather

_ARRAYS = (torch.Tensor, numpy.ndarray)
_LABELS = (str, bytes, int, float, numpy.generic)
_SEARCHED = 20_000
_LABEL_NAMES = ("y", "label", "labels", "target", "targets")


def _are_labels(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(item, _LABELS) for item in value)


def _like(model: Any, parts: Any) -> Any:
    if isinstance(model, Mapping):
        # The outputs of transformers are mappings with attributes.
        return type(model)(**parts) if hasattr(model, "to_tuple") else parts
    return model._make(parts) if hasattr(model, "_make") else type(model)(parts)


def _rows(value: Any, count: int, take: Callable[[Any], Any]) -> Any:
    if isinstance(value, _ARRAYS):
        return take(value) if value.shape[:1] == (count,) else None
    if _are_labels(value):
        return take(list(value)) if len(value) == count else None
    if isinstance(value, Mapping):
        kept = {key: rows for key, item in value.items() if (rows := _rows(item, count, take)) is not None}
        return _like(value, kept) if kept else None
    if isinstance(value, list | tuple):
        parts = [_rows(item, count, take) for item in value]
        return _like(value, parts) if any(part is not None for part in parts) else None
    return None


def rows_of(output: Any, count: int, take: Callable[[Any], Any]) -> Any:
    """Applies `take` to each part that has a row for each of `count` samples. The rest, such as a loss, is left out."""
    if (rows := _rows(output, count, take)) is None:
        what = f"the shape {list(output.shape)}" if isinstance(output, _ARRAYS) else f"a {type(output).__name__}"
        raise ValueError(f"tpu.predict needs one row for each of a batch's {count} samples, and got {what}.")
    return rows


def joined(parts: list[Any]) -> Any:
    first = parts[0]
    if isinstance(first, _ARRAYS):
        if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
            listed = " and ".join(str(list(shape)) for shape in sorted(shapes)[:2])
            raise ValueError(f"tpu.predict cannot join rows of the shapes {listed}. Pad all batches to one length.")
        return torch.cat(parts) if isinstance(first, torch.Tensor) else numpy.concatenate(parts)
    if _are_labels(first):
        return list(itertools.chain.from_iterable(parts))
    if isinstance(first, Mapping):
        return _like(first, {key: joined([part[key] for part in parts]) for key in first})
    return first and _like(first, [joined(list(column)) for column in zip(*parts, strict=True)])


def predict(core: Core, function: Any, dataset: Any, batch_size: Any, options: dict[str, Any]) -> Any:
    _check(core, function, dataset, options)
    batch_size = whole_batch(
        core, positive(batch_size, "tpu.predict needs the samples in one core's batch, such as 64")
    )
    count = len(dataset)
    each = math.ceil(count / (batch_size * core.world_size)) * batch_size
    first = core.rank * each
    indexes = [min(index, count - 1) for index in range(first, first + each)]
    options.setdefault("generator", torch.Generator())  # or it would draw from the one that training uses
    sharding = options.pop("input_sharding", None)
    batches = core.runtime.prefetching(DataLoader(dataset, batch_size, sampler=indexes, **options), sharding)

    # A function may call any model. One that is garbage may be gone on some cores, so they go by their number.
    models = [function] if is_model(function) else [reference() for reference in core.lasting_state(Replicated)]
    _take_buffers_of_core_0(core, models)
    parts, call = [], _with_a_batch(function)
    with torch.no_grad(), _evaluating(_models_used_by(function, models)):
        outputs = (rows_of(call(batch), batch_size, lambda rows: rows) for batch in batches)
        # One behind, so that the device has a batch to work on while the last is fetched.
        for at, (output, _) in enumerate(itertools.pairwise(itertools.chain(outputs, [None]))):
            core.runtime.sync()
            if (real := min(batch_size, count - first - at * batch_size)) > 0:
                parts.append(rows_of(output, batch_size, lambda rows, real=real: _on_the_host(rows)[:real]))  # type: ignore[misc]
    return joined([part for own in gather(core, "tpu.predict", [joined(parts)] if parts else []) for part in own])


def _check(core: Core, function: Any, dataset: Any, options: dict[str, Any]) -> None:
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
    if is_model(function) and not all(map(core.runtime.is_on_device, function.parameters())):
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
    """Raises if the model may need more than the batch's first item.

    A batch of two, whose second item has one value a sample, is an input and its label.
    """
    parameters = inspect.signature(unwrapped(model).forward).parameters.values()
    names = [own.name for own in parameters if own.kind in (own.POSITIONAL_ONLY, own.POSITIONAL_OR_KEYWORD)]
    if len(batch) < 2 or len(names) < 2 or names[1] in _LABEL_NAMES:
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


def _take_buffers_of_core_0(core: Core, models: list[Any]) -> None:
    """Copies core 0's buffers to all cores, on the host, which needs no graph.

    Each core's batch norm has statistics of its own, and core 0's are those that come back to the notebook.
    """
    core.runtime.sync()
    if core.world_size == 1:
        return
    own = {(at, name): b for at, model in enumerate(models) if model is not None for name, b in model.named_buffers()}
    first = gather(core, "tpu.predict", own if core.rank == 0 else None)[0]
    for key in own.keys() & first.keys() if core.rank else ():
        own[key].data = first[key].to(own[key].device)
