"""Pickles one result. It is whole by itself, and says besides which of its parts the notebook has the originals of."""

import math
import pickle
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.utils.data import DistributedSampler

from tpu_magic.transfer.cpu_pickling import CpuPickler, is_code, is_data
from tpu_magic.transfer.models import (
    is_model,
    is_torchs_shard,
    is_wrapper,
    successor_of,
    trained_kinds,
    unwrapped,
    without_residue,
)
from tpu_magic.transfer.object_graph import nodes_written
from tpu_magic.transfer.pickle_file import LARGE_BUFFER, PickleTarget
from tpu_magic.transfer.pickling import bytes_of, layout_of, tensor_over
from tpu_magic.transfer.secret_filter import may_hold_text
from tpu_magic.transfer.to_cores.pack import refuse_if_bound
from tpu_magic.transfer.to_cores.tracker_proxies import tracker_attributes
from tpu_magic.transfer.to_notebook import load
from tpu_magic.transfer.to_notebook.find_changes import Baseline, Changes
from tpu_magic.transfer.to_notebook.manifest import Entry, Sink
from tpu_magic.transfer.to_notebook.update_in_place import (
    Recipe,
    container_recipe,
    definition_state,
    is_frame,
    object_recipe,
    twin_of,
)

_PLAIN = frozenset((type(None), bool, int, float, str, bytes, tuple))
# An unchanged input of this many bytes or items is only named. A smaller one is worth having after a restart.
_LARGE_BYTES, _LARGE_ITEMS = 16 * LARGE_BUFFER, 100_000
# A config, a tokenizer or a transform that a class uses is smaller than this; a Trainer is not.
_LARGEST_HELPER = 64 * 2**20
# In a later cell, these would give every core the share of core 0, or move batches to a device that is gone.
_OF_ONE_CORE = {
    *("ZeroRedundancyOptimizer", "ShardedLoader", "MpDeviceLoader", "ParallelLoader", "PerDeviceLoader"),
    *("DataLoaderShard", "DataLoaderDispatcher", "BatchSamplerShard", "IterableDatasetShard", "_FabricDataLoader"),
}


@dataclass
class Context:
    """Holds what the picklers of all entries in one set of results share."""

    namespace: Mapping[str, Any]
    baseline: Baseline
    changes: Changes
    # By the id of a layer that was sharded: its whole parameters.
    whole: Mapping[int, dict[str, Any]] = field(default_factory=dict)
    # The parameters and optimizers whose values a checkpoint has.
    without_weights: frozenset[int] = frozenset()
    on_device_read: Callable[[Any], None] = lambda _: None
    # By id: an object, the entry that has it, and its number there.
    written: dict[int, tuple[Any, int, int]] = field(default_factory=dict)
    # By id: what stands for an object that the notebook has, and the other way round.
    substitutes: dict[int, Any] = field(default_factory=dict)
    numbers: dict[int, int] = field(default_factory=dict)
    travels: dict[str, bool] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.numbers.update(self.baseline.numbers)
        for node in self.baseline.table.values():
            self.substitute(node, successor_of(node))
        for layer, parameters in self.whole.items():
            for name, parameter in parameters.items():
                self.substitute(self.baseline.parameters.get((layer, name)), parameter)

    def substitute(self, old: Any, new: Any) -> None:
        if new is not old and id(old) in self.baseline.numbers:
            self.substitutes[id(old)], self.numbers[id(new)] = new, self.baseline.numbers[id(old)]


class _Reduction:
    """Loads as `function(*arguments)`, followed by `load.set_state` if there is a state."""

    def __init__(self, function: Callable[..., Any], *arguments: Any, state: Any = None) -> None:
        self._reduced = (
            (function, arguments) if state is None else (function, arguments, state, None, None, load.set_state)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _IntoSink(PickleTarget):
    """Writes large buffers out as they come, so that they are never all in RAM."""

    def __init__(self, sink: Sink) -> None:
        super().__init__()
        self.sink = sink
        self.ranges: list[tuple[int, int]] = []

    def check(self, extra: int) -> None:
        self.sink.check(self.cost + extra)

    def take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < LARGE_BUFFER:
            return True
        self.ranges.append(self.sink.put(buffer.raw(), is_numbers=not may_hold_text(buffer)))
        return False


def _is_large(value: Any) -> bool:
    if isinstance(value, torch.UntypedStorage):
        return bool(value.nbytes() >= _LARGE_BYTES)
    if is_frame(value):
        return bool(value.size * 8 >= _LARGE_BYTES)
    if type(value) in (list, dict, set):
        return len(value) >= _LARGE_ITEMS
    return type(value).__name__ == "ndarray" and value.nbytes >= _LARGE_BYTES


def _refuse_if_of_one_core(value: Any) -> None:
    kind = type(value)
    refuse_if_bound(kind)
    is_split = issubclass(kind, DistributedSampler) and vars(value).get("num_replicas", 1) > 1
    if is_split or any(base.__name__ in _OF_ONE_CORE for base in kind.__mro__):
        raise TypeError("it holds only one core's share")
    if tracker_attributes(kind):
        raise TypeError("it writes from a process that has ended")
    module = value.__name__ if kind is ModuleType else value.__module__ if is_code(value) else kind.__module__
    if str(module).partition(".")[0] == "torch_tpu":  # loading it would import that library into the kernel
        raise TypeError("it belongs to the TPU's runtime")


def takes_stand_ins(entry: Entry) -> bool:
    """Says whether parts of the entry may be left on the cores. Any other object would only look whole."""
    return entry.role == "changed" or entry.kind in ("dict", "list")


class ResultPickler(CpuPickler):
    """Pickles one entry. With `careful` it leaves out what cannot be pickled; `dropped` lists that for layers."""

    def __init__(self, sink: Sink, context: Context, entry: Entry, *, careful: bool = False) -> None:
        self._out = _IntoSink(sink)
        super().__init__(self._out, context.namespace, ())
        self._context, self._entry, self._careful = context, entry, careful
        self._calls: dict[int, tuple[Any, _Reduction]] = {}
        self._weights: set[int] = set()
        self._accepted: set[type] = set()
        self.dropped: dict[str, str] = {}
        self.globals_ref[id(context.namespace)] = _Reduction(load.cell_globals)

    def write(self, value: Any, parts: list[Any]) -> None:
        """Writes the entry. `parts` must be brought up to date even if `value` no longer holds them."""
        self.dump((value, parts))
        entry, sink = self._entry, self._out.sink
        entry.stream, entry.buffers = sink.put(b"".join(self._out.stream)), self._out.ranges
        entry.place, entry.size = sink.place, sink.end - sink.start
        entry.touches = sorted(set(entry.touches) - {entry.group})

    def lend(self, position: int) -> None:
        """Lets later entries take this one's objects from it, so that what was shared still is."""
        memo = self.memo.copy()
        for key, (value, call) in self._calls.items():
            if key not in self._context.written:
                self._context.written[key] = (value, position, memo[id(call)][0])
        definitions = {memo[id(value)][0]: value for value in self.definitions}
        for number, value in {**nodes_written(self), **definitions}.items():
            self._context.written.setdefault(id(value), (value, position, number))

    def wants_global(self, name: str) -> bool:
        value, travels = self.namespace[name], self._context.travels
        if self._entry.role == "definitions":  # only for a kernel that has lost its own
            return is_code(value) or type(value) in _PLAIN
        if name not in travels:
            travels[name] = is_code(value) or is_data(value) or not self._trouble_with(value)
        return travels[name]

    def _reduce_definition(self, value: Any) -> Any:
        reduced = super()._reduce_definition(value)
        if reduced is NotImplemented or getattr(value, "__globals__", None) is not self.namespace:
            return reduced
        make, arguments, state, _, _, fill = reduced
        return make, arguments, (fill, *state), None, None, load.set_function

    def _trouble_with(self, value: Any, most: float = _LARGEST_HELPER) -> str:
        try:
            _TestPickler(PickleTarget(most), self._context).dump(value)
        except Exception as error:  # whatever the object's own methods raise
            return f"cannot be pickled: {error}"
        return ""

    def persistent_id(self, value: Any) -> Any:
        """Returns what to pickle in the value's place, if anything. No other hook sees lists and dicts too."""
        if type(value) in _PLAIN or type(value) is _Reduction:
            return None
        context, given = self._context, value
        if is_wrapper(value) and id(value) not in context.numbers:
            value = unwrapped(value)
        value = context.substitutes.get(id(value), value)
        if id(value) not in self._calls:
            if (call := self._call_for(value)) is None:
                return None if value is given else _Reduction(load.same, value)
            self._calls[id(value)] = (value, call)
        return self._calls[id(value)][1]

    def _call_for(self, value: Any) -> _Reduction | None:
        context, entry = self._context, self._entry
        number = context.numbers.get(id(value))
        if number is not None and number < 0:
            return None if entry.role == "definitions" else self._definition(value, number)
        if number not in context.changes.group_of and not (number is not None and is_wrapper(value)):
            number = None
        group = None if number is None else context.changes.group_of.get(number)
        entry.nodes += [] if number is None else [number]
        entry.touches += [] if group is None else [group]
        entry.has_model |= is_model(value)
        if id(value) in context.written and entry.role != "definitions":
            entry.borrows.append(home := context.written[id(value)][1:])
            return _Reduction(load.borrowed, *home, number, group)
        if number is None:
            return self._stand_in_for(value) if self._careful and takes_stand_ins(entry) else None
        if group is None and _is_large(value) and id(value) not in self._weights:
            names = [name for root in context.baseline.roots if root.value is value for name in root.names]
            return _Reduction(load.unchanged, number, names)
        kind, make, arguments, state = self._recipe(value)
        return _Reduction(load.node, number, group, kind, make, arguments, state=None if state is None else [state])

    def _stand_in_for(self, value: Any) -> _Reduction | None:
        is_entered = isinstance(value, (dict, list, tuple, set, torch.Tensor, *trained_kinds())) or is_code(value)
        if is_entered or not (trouble := self._trouble_with(value, math.inf)):
            return None
        return _Reduction(load.LeftOnTheCores, type(value).__name__, f"it {trouble}"[:200])

    def _definition(self, value: Any, number: int) -> _Reduction:
        self._entry.nodes.append(number)
        original = _Reduction(load.definition, number, value.__name__ if isinstance(value, type) else "")
        group = self._context.changes.group_of.get(number)
        if group is None or group != self._entry.group:
            return original
        return _Reduction(load.node, number, group, "definition", twin_of, (original,), state=[definition_state(value)])

    def _recipe(self, value: Any) -> Recipe:
        if recipe := container_recipe(value):
            return recipe
        if is_wrapper(value):
            return Recipe("sealed", load.same, (unwrapped(value),))
        if is_frame(value):
            # Its columns are not ours to write to: pandas shares them among frames, and copies on a write.
            value = value.copy()
        reduced = self.reducer_override(value)
        if reduced is NotImplemented:
            reducer = self.dispatch_table.get(type(value))
            reduced = reducer(value) if reducer else value.__reduce_ex__(5)
        if isinstance(reduced, str):
            return Recipe("sealed", load.same, (_Reduction(pickle.loads, pickle.dumps(value)),))
        if isinstance(value, torch.UntypedStorage):
            return Recipe("storage", *reduced)
        if type(value) in (torch.Tensor, torch.nn.Parameter) and reduced[0] is load.tensor:
            return Recipe("tensor", *reduced)
        if (numpy := sys.modules.get("numpy")) and isinstance(value, numpy.ndarray):
            is_in_ram = type(value) is numpy.ndarray
            return Recipe("array" if is_in_ram else "sealed", load.same, (value.view(),))
        return object_recipe(reduced)

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind not in self._accepted:
            _refuse_if_of_one_core(value)
            self._accepted.update(() if issubclass(kind, DistributedSampler) or is_code(value) else [kind])
        if kind.__name__ == "Figure" and kind.__module__ == "matplotlib.figure":  # or the notebook shows it again
            make, arguments, state, *_ = value.__reduce_ex__(5)
            return make, arguments, {**state, "_restore_to_pylab": False}
        if kind is torch.UntypedStorage and value.device.type == "cpu":
            return load.storage, self._out.sink.put(bytes_of(value), is_numbers=True)
        if isinstance(value, torch.Tensor) and getattr(value, "_is_sharded", False):
            raise TypeError("it holds only one core's shard; tpu.checkpoint saves all")
        if isinstance(value, torch.Tensor) and is_torchs_shard(value):
            raise TypeError("it holds only one core's shard; save it with torch.distributed.checkpoint")
        if kind in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_quantized:
            return self._reduce_tensor(value)
        if is_model(value) and not is_wrapper(value) and not isinstance(value, torch.jit.ScriptModule):
            reduced = super().reducer_override(value)
            make, arguments, state, *rest = value.__reduce_ex__(5) if reduced is NotImplemented else reduced
            return (make, arguments, self._layer_state(value, state) if type(state) is dict else state, *rest)
        if isinstance(value, torch.optim.Optimizer) and id(value) in self._context.without_weights:
            make, arguments, state, *_ = value.__reduce_ex__(5)
            return make, arguments, {**state, "state": type(value.state)(dict)}
        return super().reducer_override(value)

    def _reduce_tensor(self, tensor: Any) -> tuple[Any, ...]:
        is_parameter = type(tensor) is torch.nn.Parameter
        if id(tensor) in self._context.without_weights:
            data: Any = _Reduction(load.empty, tuple(tensor.shape), tensor.dtype)
        elif tensor.is_meta:
            data = _Reduction(load.empty, tuple(tensor.shape), tensor.dtype, "meta")
        elif tensor.device.type == "cpu":
            plain = tensor.detach().resolve_conj().resolve_neg()
            if is_parameter:
                self._weights.add(id(plain.untyped_storage()))
            data = _Reduction(tensor_over, plain.untyped_storage(), *layout_of(plain))
        else:
            # Straight into the file, so that the host never holds more than one tensor of it.
            self._out.check(tensor.numel() * tensor.element_size())
            self._context.on_device_read(tensor)
            # FSDP casts buffers to the type that it computes in.
            copy = tensor.detach().cpu().to(getattr(tensor, "_orig_dtype", tensor.dtype)).contiguous()
            storage = _Reduction(load.storage, *self._out.sink.put(bytes_of(copy.untyped_storage()), is_numbers=True))
            data = _Reduction(tensor_over, storage, *layout_of(copy))
        requires_grad = tensor.requires_grad and tensor.is_leaf and (is_parameter or tensor.device.type == "cpu")
        attributes = {name: item for name, item in vars(tensor).items() if name != "_orig_dtype"}
        return load.tensor, (data, is_parameter, requires_grad, attributes)

    def _layer_state(self, layer: Any, state: dict[str, Any]) -> dict[str, Any]:
        clean = without_residue(state)
        if whole := self._context.whole.get(id(layer)):
            clean = {name: value for name, value in clean.items() if name not in whole}
            clean["_parameters"] = {**whole, **state["_parameters"]}
        for name, value in list(clean.items()) if self._careful else ():
            if name not in ("_parameters", "_buffers", "_modules") and (trouble := self._trouble_with(value)):
                self.dropped[name] = trouble
                if name.endswith("_hooks"):
                    clean[name] = type(value)()
                else:
                    del clean[name]
        for name in ("_parameters", "_backward_hooks"):
            if name in clean and id(clean[name]) not in self._context.numbers:
                self._context.substitute(state[name], clean[name])
        return clean


class _TestPickler(CpuPickler):
    """Tests whether a value can be pickled, apart from its tensors and layers and what the notebook has anyway."""

    def __init__(self, target: PickleTarget, context: Context) -> None:
        super().__init__(target, context.namespace, ())
        self._context = context

    def wants_global(self, name: str) -> bool:
        return False

    def reducer_override(self, value: Any) -> Any:
        _refuse_if_of_one_core(value)
        number = self._context.numbers.get(id(value))
        is_known = number is not None and (number < 0 or self._context.changes.group_of.get(number, 0) is None)
        if is_known or isinstance(value, torch.Tensor | torch.nn.Module):
            return (int, ()) if not isinstance(value, FunctionType | type) else (load.same, (None,))
        return super().reducer_override(value)
