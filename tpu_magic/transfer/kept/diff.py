"""Finds which parts of an object the notebook has changed, and makes the same change to a core's copy.

A change goes in place, since a core's optimizer or loader holds that very copy. And it goes part by part: after
`model.eval()` in the notebook, the weights on the cores stay as they are.
"""

import copyreg
import pickle
import sys
import weakref
import zlib
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

from tpu_magic.transfer.cpu_pickling import is_code
from tpu_magic.transfer.models import ATOMS, is_model, is_optimizer, is_scheduler
from tpu_magic.transfer.object_graph import LONGEST_ENTERED, is_definition
from tpu_magic.transfer.pickle_file import LARGE_BUFFER, PickleTarget
from tpu_magic.transfer.pickling import Pickler, bytes_of, layout_of
from tpu_magic.transfer.to_cores.tracker_proxies import is_remote
from tpu_magic.transfer.to_notebook import update_in_place

# The one part of an object that has no others, and the order of a dict's keys. A dict's other parts are `(key,)`.
WHOLE, ORDER = "<whole>", "<order>"
_PICKLING = ("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__")


class PartUpdate(NamedTuple):
    """Holds new values for some parts of the object that has this key."""

    key: int
    parts: dict[Any, Any]
    removed: list[Any]


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and type(value) in (torch.Tensor, torch.nn.Parameter)


def is_array(value: Any) -> bool:
    return type(value) is getattr(sys.modules.get("numpy"), "ndarray", None)


def _is_all_in_its_attributes(value: Any) -> bool:
    kind = type(value)
    if kind is SimpleNamespace or is_scheduler(value):
        return True
    if is_model(value):
        return not isinstance(value, sys.modules["torch"].jit.ScriptModule)
    pickles_itself = any(name in vars(base) for base in kind.__mro__[:-1] for name in _PICKLING)
    is_container = issubclass(kind, dict | list | set | tuple | str | bytes | int | float)
    has_slots = copyreg._slotnames(kind)  # type: ignore[attr-defined]
    return bool(kind.__dictoffset__) and not (pickles_itself or is_container or has_slots)


def _is_storage(value: Any) -> bool:
    return type(value).__name__ == "UntypedStorage"


def _is_keyed(value: Any) -> bool:
    is_short = type(value) in (dict, OrderedDict, defaultdict, Counter) and len(value) <= LONGEST_ENTERED
    return is_short and ATOMS.issuperset(map(type, value))


def parts_of(value: Any) -> dict[Any, Any]:
    """Splits an object into the named parts that are compared and updated one by one."""
    if is_definition(value):
        return {name: part for name, part in update_in_place.definition_state(value).items() if name != "__module__"}
    if is_code(value) or is_remote(value):
        return {}
    if is_tensor(value):
        return {"data": value.detach(), "requires_grad": value.requires_grad}
    if _is_storage(value):
        return {"bytes": bytes_of(value)}
    if is_array(value):
        return {"data": _Values(value)}
    if _is_keyed(value):
        return {**{(key,): item for key, item in value.items()}, ORDER: list(value)}
    if recipe := update_in_place.container_recipe(value):
        return {"items": recipe.state}
    if is_optimizer(value):
        return dict(value.__getstate__())
    return dict(vars(value)) if _is_all_in_its_attributes(value) else {WHOLE: _Itself(value)}


class _Values:
    """Pickles as a copy of an array that would otherwise go by its key."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return (self._array if self._array.flags.forc else self._array.copy()).__reduce_ex__(5)


class _Itself:
    """Pickles as the recipe of an object that would otherwise go by its key."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        reduced = self._value.__reduce_ex__(5)
        recipe = (
            update_in_place.Recipe("sealed", str, ())
            if isinstance(reduced, str)
            else update_in_place.object_recipe(reduced)
        )
        return tuple, ((recipe.kind, recipe.state, recipe.arguments),)


class Digests(PickleTarget):
    """Sums up values by their pickles. A large buffer is read once, however many of them hold it."""

    def __init__(self) -> None:
        super().__init__()
        self._sum = 0
        self._buffers: dict[tuple[int, int], tuple[memoryview, int]] = {}

    def of(self, value: Any, key_of: Callable[[Any], int | None]) -> Any:
        """Returns the value's digest, or None if it cannot be pickled. An object that has a key counts only by that."""
        if type(value) in (bool, int, type(None)):
            return type(value), value
        if (key := key_of(value)) is not None:
            return "key", key
        if type(value) in (dict, OrderedDict, set) and not value:  # a shortcut, since each layer has a dozen
            return type(value)
        self._sum = 0
        try:
            _Digester(self, key_of).dump(value)
        except Exception:  # whatever the objects' own methods raise
            return None
        return self._sum

    def write(self, data: Any) -> None:
        self._sum = zlib.crc32(data, self._sum)

    def take_buffer(self, buffer: pickle.PickleBuffer) -> bool:
        raw, numpy = buffer.raw(), sys.modules.get("numpy")
        if raw.nbytes < LARGE_BUFFER or numpy is None:
            return True
        key = (numpy.frombuffer(raw, "u1").ctypes.data, raw.nbytes)
        if key not in self._buffers:
            self._buffers[key] = (raw, zlib.crc32(raw))  # held, so that no other buffer takes its address
        self.write(self._buffers[key][1].to_bytes(4, "little"))
        return False


class _Digester(Pickler):
    """Pickles into a digest. A function or class counts by its identity, since its globals are separate variables."""

    def __init__(self, target: Digests, key_of: Callable[[Any], int | None]) -> None:
        super().__init__(target, {}, share_globals=False)
        self._key_of = key_of

    def persistent_id(self, value: Any) -> Any:
        return None if type(value) in ATOMS else self._key_of(value)

    def reducer_override(self, value: Any) -> Any:
        if is_definition(value):
            return int, (id(value),)
        if (
            is_tensor(value)
            and value.layout == sys.modules["torch"].strided
            and value.is_cpu
            and not value.is_quantized
        ):
            # The version counts: loading the same values again must undo what the cores have made of the tensor.
            version, storage = 0 if value.is_inference() else value._version, value.untyped_storage()
            return tuple, ((version, *layout_of(value), self._key_of(storage), pickle.PickleBuffer(bytes_of(storage))),)
        return super().reducer_override(value)


class Identity:
    """Recognises an object without keeping it alive. Without a weak reference, a reused address can fool it."""

    def __init__(self, value: Any) -> None:
        self._id, self._type = id(value), type(value)
        try:
            self._weak: weakref.ref[Any] | None = weakref.ref(value)
        except TypeError:
            self._weak = None

    @property
    def is_certain(self) -> bool:
        return self._weak is not None

    def is_of(self, value: Any) -> bool:
        if self._weak:
            return value is not None and self._weak() is value
        return type(value) is self._type and (type(value) in ATOMS or id(value) == self._id)


def apply_patch(target: Any, patch: PartUpdate) -> None:
    """Makes the notebook's change to a core's copy. Raises TypeError if the copy cannot take it."""
    parts = patch.parts
    if is_definition(target):
        state = {**update_in_place.definition_state(target), **parts}
        update_in_place.fill(
            "definition", target, {name: part for name, part in state.items() if name not in patch.removed}
        )
    elif is_tensor(target):
        _patch_tensor(target, parts.get("data"))
        target.requires_grad = parts.get("requires_grad", target.requires_grad)
    elif _is_storage(target):
        if target.nbytes() != len(parts["bytes"]):
            raise TypeError("its size has changed")
        _patch_array(bytes_of(target), parts["bytes"])
    elif is_array(target):
        _patch_array(target, parts["data"])
    elif "items" in parts and update_in_place.container_recipe(target):
        update_in_place.fill("items", target, parts["items"])
    elif WHOLE in parts:
        kind, state, _ = parts[WHOLE]
        if kind != "object":
            raise TypeError(f"a {type(target).__name__} cannot be changed in place")
        update_in_place.fill("object", target, state)
    elif isinstance(target, dict):
        _patch_dict(target, patch)
    else:
        vars(target).update(parts)
        for name in patch.removed:
            vars(target).pop(name, None)


def _patch_dict(target: Any, patch: PartUpdate) -> None:
    if "items" in patch.removed:
        target.clear()
    for name in patch.removed:
        if type(name) is tuple:
            target.pop(name[0], None)
    for name, value in patch.parts.items():
        if name != ORDER:
            target[name[0]] = value
    if order := patch.parts.get(ORDER):
        for key in dict.fromkeys([*(key for key in order if key in target), *target]):
            target[key] = target.pop(key)


def _patch_array(target: Any, data: Any) -> None:
    if (target.shape, target.dtype) != (data.shape, data.dtype):
        raise TypeError("its shape or type has changed")
    # Only what differs is written, since a page that is written to is no longer shared with the other cores.
    numpy = sys.modules["numpy"]
    differs = numpy.ones(target.shape, bool) if target.dtype.hasobject else target != data
    if differs.any():  # a view that cannot be written may have had it from its base
        numpy.copyto(target, data, where=differs)


def _patch_tensor(target: Any, data: Any) -> None:
    if data is None:
        return
    if target.is_cpu or (target.shape, target.dtype) != (data.shape, data.dtype):
        target.data = data.to(target.device)
    else:  # it keeps its sharding
        with sys.modules["torch"].no_grad():
            target.copy_(data)


def in_order(patch: PartUpdate) -> bool:
    """Returns a sort key that puts a storage's update before those of the tensors over it."""
    return "bytes" not in patch.parts
