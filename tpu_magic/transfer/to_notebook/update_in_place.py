"""Gives one of the notebook's objects the state of its copy on a core, in a way that can be undone."""

import contextlib
import copyreg
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, Literal, NamedTuple

Kind = Literal["items", "object", "array", "storage", "tensor", "definition", "sealed"]
OnFailure = Callable[[Callable[[], object]], object]

_CONTAINERS = (list, dict, set, bytearray, deque, OrderedDict, defaultdict, Counter)
# Python writes these as it goes, or they cannot be set.
_HOUSEKEEPING = ("__dict__", "__weakref__", "__slotnames__", "__annotations__", "__firstlineno__", "_abc_impl")


class Recipe(NamedTuple):
    """Says how to rebuild an object: `make(*arguments)` makes it, and `state` comes later so that cycles can close."""

    kind: Kind
    make: Callable[..., Any]
    arguments: tuple[Any, ...]
    state: Any = None


def is_frame(value: Any) -> bool:
    pandas = sys.modules.get("pandas")
    return pandas is not None and issubclass(type(value), pandas.DataFrame | pandas.Series)


def container_recipe(value: Any) -> Recipe | None:
    if (kind := type(value)) not in _CONTAINERS:
        return None
    arguments = (value.default_factory,) if kind is defaultdict else ((), value.maxlen) if kind is deque else ()
    items = dict(value) if isinstance(value, dict) else bytes(value) if kind is bytearray else list(value)
    return Recipe("items", kind, arguments, (dict(getattr(value, "__dict__", {})), items))


def object_recipe(reduced: tuple[Any, ...]) -> Recipe:
    """Turns what `__reduce__` returns into a recipe. An object that is all in its arguments is sealed to changes."""
    make, arguments, *rest = reduced
    state, items, pairs, *setter = (*rest, None, None, None)
    is_blank = getattr(make, "__name__", "") in ("__newobj__", "__newobj_ex__") or make is copyreg._reconstructor  # type: ignore[attr-defined]
    if any(setter):
        raise TypeError("it has a state setter of its own")
    if state is None and items is None and pairs is None and not is_blank:
        return Recipe("sealed", make, arguments)
    # A copy, since the instance's own __dict__ must not become shared.
    state = dict(state) if type(state) is dict else state
    return Recipe("object", make, arguments, (state, items and list(items), pairs and list(pairs)))


def definition_state(definition: Any) -> dict[str, Any]:
    """Returns what can change in a function or class: its attributes, defaults and closure."""
    if isinstance(definition, FunctionType):
        cells = {}
        for at, cell in enumerate(definition.__closure__ or ()):
            with contextlib.suppress(ValueError):  # it is empty
                cells[f"<cell {at}>"] = cell.cell_contents
        defaults = {"__defaults__": definition.__defaults__, "__kwdefaults__": definition.__kwdefaults__}
        return {**vars(definition), **defaults, **cells}
    return {
        name: value
        for name, value in vars(definition).items()
        if name not in _HOUSEKEEPING and not isinstance(value, MemberDescriptorType | GetSetDescriptorType)
    }


def twin_of(definition: Any) -> Any:
    """Returns a function or class that can take another state, and leave this one as it is."""
    if isinstance(definition, FunctionType):
        cells = tuple(CellType() for _ in definition.__closure__ or ())
        return FunctionType(definition.__code__, definition.__globals__, definition.__name__, None, cells)
    return type(definition)(definition.__name__, (definition,), {"__module__": definition.__module__})


def can_take(kind: Kind, original: Any, fresh: Any) -> bool:
    """Says whether `original` can be made equal to `fresh`, which may be blank."""
    if kind == "array":
        same = type(original) is type(fresh) and (original.shape, original.dtype) == (fresh.shape, fresh.dtype)
        return bool(same and original.flags.writeable)
    if kind == "storage":
        return type(original) is type(fresh) and original.nbytes() == fresh.nbytes()
    if kind == "tensor":
        alike = type(original) is type(fresh) and (original.device, original.layout) == (fresh.device, fresh.layout)
        return bool(alike and original.is_leaf and not original.is_inference())
    if kind == "object":  # a lazy layer changes its class at its first use
        return type(original) is type(fresh) or (hasattr(original, "__dict__") and hasattr(original, "_modules"))
    return kind == "definition" or (kind == "items" and type(original) is type(fresh))


def fill(kind: Kind, target: Any, state: Any) -> None:
    """Gives a blank object its state."""
    if kind == "items":
        _put_items(target, *state)
    elif kind == "object":
        _put_state(target, *state)
    elif kind == "definition":
        _put_definition(target, state)


def patch(kind: Kind, original: Any, fresh: Any, state: Any, on_failure: OnFailure) -> None:
    """Changes `original` in place. It first tells `on_failure` how to undo that."""
    if kind == "array":
        before = original.copy()
        on_failure(lambda: original.__setitem__(..., before))
        original[...] = fresh
    elif kind == "storage":
        before = original.clone()
        on_failure(lambda: original.copy_(before))
        original.copy_(fresh)
    elif kind == "tensor":
        before = (original.data, original.requires_grad, original.grad, dict(vars(original)))
        on_failure(lambda: _put_tensor(original, *before))
        _put_tensor(original, fresh.data, fresh.requires_grad, None, dict(vars(fresh)))
    elif kind == "items":
        before = container_recipe(original)
        on_failure(lambda: _put_items(original, *before.state))
        _put_items(original, *state)
    elif kind == "definition":
        before = definition_state(original)
        on_failure(lambda: _put_definition(original, before))
        _put_definition(original, state)
    else:
        _patch_object(original, fresh, state, on_failure)


def _patch_object(original: Any, fresh: Any, state: Any, on_failure: OnFailure) -> None:
    kind, attributes = type(original), getattr(original, "__dict__", None)
    is_layer = attributes is not None and "_modules" in attributes
    # An object with its own way of pickling may keep what that leaves out, such as a connection.
    is_all_in_its_attributes = is_layer or (not hasattr(kind, "__setstate__") and not _has_own_getstate(kind))
    kept = dict(attributes or {})
    before = None if is_layer else object_recipe(original.__reduce_ex__(5)).state

    def put_back() -> None:
        if before:
            _put_state(original, *before)
        if attributes is not None:
            object.__setattr__(original, "__class__", kind)
            vars(original).clear()
            vars(original).update(kept)

    on_failure(put_back)
    if type(fresh) is not kind:
        object.__setattr__(original, "__class__", type(fresh))
    if is_all_in_its_attributes:
        if attributes is not None:
            attributes.clear()
        for name in copyreg._slotnames(kind):  # type: ignore[attr-defined]
            with contextlib.suppress(AttributeError):
                object.__delattr__(original, name)
    _put_state(original, *state)


def _has_own_getstate(kind: type) -> bool:
    return any("__getstate__" in vars(base) for base in kind.__mro__[:-1])


def _put_items(target: Any, attributes: dict[str, Any], items: Any) -> None:
    target.clear()
    if isinstance(target, dict):
        (dict if type(target) is Counter else type(target)).update(target, items)
    elif isinstance(target, set):
        target.update(items)
    else:
        target.extend(items)
    if attributes:
        vars(target).update(attributes)


def _put_state(target: Any, state: Any, items: list[Any] | None, pairs: list[Any] | None) -> None:
    """Sets an object's state and items as pickle does."""
    for contents in (items, pairs):
        if contents is not None:
            target.clear()
    if items:
        target.extend(items)
    for key, value in pairs or ():
        target[key] = value
    if state is not None and hasattr(type(target), "__setstate__"):
        target.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        if attributes:
            vars(target).update(attributes)
        for name, value in (slots or {}).items():
            object.__setattr__(target, name, value)


def _put_tensor(target: Any, data: Any, requires_grad: bool, grad: Any, attributes: dict[str, Any]) -> None:
    target.grad = None
    target.requires_grad_(False)
    target.data = data
    target.requires_grad_(requires_grad)
    target.grad = grad
    vars(target).clear()
    vars(target).update(attributes)


def _put_definition(target: Any, state: dict[str, Any]) -> None:
    now = definition_state(target)
    for name in now.keys() - state.keys():
        if not name.startswith(("<cell", "__")):
            delattr(target, name)
    for name, value in state.items():
        if name.startswith("<cell"):
            target.__closure__[int(name[6:-1])].cell_contents = value
        elif name not in now or now[name] is not value:
            setattr(target, name, value)
