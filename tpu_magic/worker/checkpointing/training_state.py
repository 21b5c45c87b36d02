"""Works out what one series of checkpoints trains: its loop, what that reads, and what it has changed so far."""

import contextlib
import ctypes
import functools
import linecache
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from numbers import Integral
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

import numpy

from tpu_magic.checkpoints import comparison, state
from tpu_magic.checkpoints.loop.digests import SAMPLE, digest
from tpu_magic.checkpoints.loop.inventory import Inventory, Part
from tpu_magic.checkpoints.loop.loop_state import LARGEST_IN_DATA, LoopState
from tpu_magic.checkpoints.loop.loop_values import encoded
from tpu_magic.masking import Masker, names_a_secret
from tpu_magic.protocol.frames import is_library
from tpu_magic.source.loop_code import Code, Loop, checkpointed_loop, epochs_loop, outer_counters, resumed_loop
from tpu_magic.source.names import global_reads, nested_code
from tpu_magic.transfer.models import ATOMS, is_model, is_optimizer, is_scheduler, unwrapped
from tpu_magic.transfer.places import MISSING, Place, item
from tpu_magic.units import MIB
from tpu_magic.worker.core import Core
from tpu_magic.worker.reporting.loop_progress import integer_of
from tpu_magic.worker.reporting.stacks import local_variables
from tpu_magic.worker.results import ResultSender
from tpu_magic.worker.training.data_split import Positions
from tpu_magic.worker.training.seeding import Seeds

# A larger value that holds tensors is taken for a model's weights, which only core 0 saves.
_LARGEST_OF_EACH_CORE = 32 * MIB
_FOLD = re.compile(r"(\w+_)?fold(_?(id|idx|index|no|num))?", re.I)


def _users_frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()) if not is_library(frame.f_code.co_filename))


def _source(frame: FrameType) -> str:
    return "".join(linecache.getlines(frame.f_code.co_filename))


def _scope(frame: FrameType) -> dict[str, Any]:
    return {**frame.f_globals, **local_variables(frame)}


def _set_local(frame: FrameType, name: str, value: Any) -> None:
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):  # until then, that was only a copy
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        local_variables(frame)


def _places(frame: FrameType, names: list[str]) -> dict[str, Place]:
    code, own = frame.f_code, local_variables(frame)
    local = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} if code.co_name != "<module>" else ()
    return {
        name: Place(name, functools.partial(own.get, name, MISSING), functools.partial(_set_local, frame, name))
        if name in local
        else item(frame.f_globals, name)
        for name in names
    }


def _saves(frame: FrameType, names: frozenset[str]) -> bool:
    """Returns whether one of these is a function of the user's that leads to `tpu.checkpoint`."""
    scope = _scope(frame)
    pending, seen = [scope.get(name) for name in names], set()
    while pending:
        if type(function := pending.pop()) is FunctionType and function not in seen:
            seen.add(function)
            if not is_library(function.__code__.co_filename):
                if any("checkpoint" in code.co_names for code in nested_code(function.__code__)):
                    return True
                pending += map(function.__globals__.get, global_reads(function.__code__))
    return False


def loop_of_epochs(frame: FrameType) -> Loop | None:
    return epochs_loop(_source(frame), frame.f_lineno)


def loop_after_resume(frame: FrameType) -> Loop | None:
    return resumed_loop(_source(frame), frame.f_lineno, functools.partial(_saves, frame))


def loop_around_checkpoint(frame: FrameType) -> Loop | None:
    return checkpointed_loop(_source(frame), frame.f_lineno)


class LoopChanges(NamedTuple):
    """Holds what a loop has changed beside the objects that it has passed."""

    # By path: the objects with a state of their own, and all else as it is stored.
    stateful: dict[str, Any]
    values: dict[str, Any]
    # For this core's part of the checkpoint. The values that it has in common with core 0 are not among them.
    of_this_core: dict[str, Any]


class Training:
    """Follows one training loop on one core. It is made before the loop begins or resumes.

    `passed` are the objects that the cell has named for the checkpoint. A Trainer saves its state by itself, so it has
    no loop, and passes its `model`, and what it trains that with as `described`.
    """

    def __init__(
        self,
        core: Core,
        passed: Mapping[str, Any],
        find_loop: Callable[[FrameType], Loop | None] = lambda _: None,
        *,
        model: Any = None,
        described: Mapping[str, Any] | None = None,
        count: Any = None,
        has_key: bool = False,
    ) -> None:
        self._core, self._model, self._described = core, model, described or {}
        self.loop: Loop | None = None
        self._code: CodeType | None = None
        for frame in _users_frames():
            if loop := find_loop(frame):
                self.loop, self._code = loop, frame.f_code
                break
        inventory = self._inventory(passed)
        self._state = LoopState(inventory, self.loop.assigned if self.loop else (), _ids(passed))
        # By path, as the loop found them. Those that it then changes turn out to be its state.
        self._settings = {**self._of_the_parts(inventory), **self._of_the_run(count, has_key)} if core.rank == 0 else {}
        self._changed: set[str] = set()

    @property
    def is_training(self) -> bool:
        """Says whether the cell trains, and does not only load a model."""
        return bool(self.loop or self._described)

    def _frame(self) -> FrameType | None:
        return next((frame for frame in _users_frames() if frame.f_code is self._code), None)

    def _inventory(self, passed: Mapping[str, Any], *, with_batches: bool = False) -> Inventory:
        passed = passed if self._model is None else {"model": self._model}
        loop, frame, places = self.loop, self._frame(), {}
        code = loop.code if loop else Code("", frozenset(), frozenset(), frozenset())
        if loop and frame:
            places = _places(frame, sorted(code.names - loop.own))
            for name in () if with_batches else loop.of_one_batch & places.keys():
                if type(places[name].get()) not in ATOMS and "best" not in name.lower():
                    del places[name]
        held = {id(unwrapped(place.get())) for place in places.values()}
        others = {
            name: value for name, value in {**passed, **self._described}.items() if id(unwrapped(value)) not in held
        }
        places = {**{name: item(others, name) for name in others}, **places}
        return Inventory(places, replace(code, settings=code.settings.union(others)), _ids(passed))

    def _of_the_parts(self, inventory: Inventory) -> dict[str, str]:
        count_words, selection = (
            self.loop.count_words if self.loop else frozenset(),
            self._core.state(ResultSender).selection,
        )
        texts = {}
        for path, part in inventory.parts.items():
            is_state = part.root.path in self._state.assigned
            # Of a variable that the loop updates, the first value counts if the cell sets it. An input has moved on.
            if is_state and self.loop and selection:
                is_state = not (path in self.loop.needed and type(part.value) in ATOMS and path not in selection.given)
            keys = [holder.key for holder in part.lineage()]
            if is_state or not inventory.is_a_setting(part) or names_a_secret(str(part.key)):
                continue
            if all(comparison.is_a_setting(key, count_words) for key in keys) and (text := inventory.text(part)):
                texts[path] = text
        return texts

    def _of_the_run(self, count: Any, has_key: bool) -> dict[str, str]:
        texts, loop, frame = {}, self.loop, self._frame()
        if loop and frame:
            texts[comparison.LOOP] = Masker()(loop.code.text)
            with contextlib.suppress(LookupError, AttributeError, TypeError, ArithmeticError):
                count = integer_of(loop.count, _scope(frame)) if count is None and loop.count else count
        if count is not None:
            texts[comparison.COUNT] = str(count)
        if self.is_training and (seed := self._core.state(Seeds).last) is not None:
            texts["the seed"] = str(seed)
        # Without a key, only its place tells one fold from another.
        for outer in _users_frames() if self.is_training and not has_key else ():
            scope = _scope(outer)
            folds = filter(_FOLD.fullmatch, self._core.cell.identifiers)
            for name in {*outer_counters(_source(outer), outer.f_lineno), *folds} - (
                loop.count_words | loop.own if loop else set()
            ):
                if isinstance(scope.get(name), Integral | str):
                    texts.setdefault(name, repr(int(scope[name]) if isinstance(scope[name], Integral) else scope[name]))
        return texts

    def description(self) -> dict[str, Any]:
        """Returns the training's settings and changed paths, to store in a checkpoint or to compare with one."""
        return {
            "settings": {path: text for path, text in self._settings.items() if path not in self._changed},
            "changed": sorted(self._changed),
        }

    def continue_from(self, saved: dict[str, Any] | None) -> None:
        self._changed.update(saved["changed"] if saved else ())

    def tuned(self, passed: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the objects that have been passed, and the other optimizers and schedulers that the loop uses."""
        parts = self._inventory(passed).parts.values()
        found = {part.path: part.value for part in parts if is_optimizer(part.value) or is_scheduler(part.value)}
        return {**_once_each(found, _ids(passed)), **passed}

    def _is_kept(self, part: Part) -> bool:
        return bool(self.loop and self.loop.starts_there and part.root.path not in self.loop.handled)

    def changes(self, passed: Mapping[str, Any], copier: state.Copier) -> LoopChanges:
        """Returns what the loop has changed, ready to be stored. This is a collective."""
        inventory, own, models = self._inventory(passed), _ids(passed), _models(passed)
        changed = list(self._state.changed(inventory))
        paths = {part.path for part, _ in changed if part.path not in self._state.assigned or part.parent}
        self._changed |= {
            path for path, part in inventory.parts.items() if any(p.path in paths for p in part.lineage())
        }
        changed = [pair for pair in changed if self._is_kept(pair[0]) and id(pair[0].value) not in own]
        if self._core.world_size > 1:
            changed = [(part, (stamp, part.kind == "object" and digest(part.value, SAMPLE))) for part, stamp in changed]
        of_core_0 = self._core.swap("tpu.checkpoint", {part.path: stamp for part, stamp in changed})[0]
        stateful, values, missing, listed = {}, {}, {}, []
        for part, stamp in changed:
            try:
                if self._state.can_load(part):
                    state.storable(state.live_state(part.value), "its state", lambda tensor: tensor)
                    stateful[part.path] = part.value
                elif not is_model(part.value) or part.place:
                    is_shared = self._core.rank and part.path in of_core_0
                    if is_shared and (of_core_0[part.path] == stamp or _size(part, models) > _LARGEST_OF_EACH_CORE):
                        listed.append(part.path)
                    elif not part.is_data or _size(part, models) <= LARGEST_IN_DATA:
                        values[part.path] = self._state.stored(part, copier, models)
            except TypeError as error:
                if self._is_missed(part):
                    missing[part.path] = str(error)
        removed = [pair for pair in self._state.removed(inventory) if self._is_kept(inventory.parts[pair[0]])]
        of_this_core = {
            "shared": listed,
            "removed": removed,
            "missing": missing,
            "values": values if self._core.rank else {},
        }
        return LoopChanges(_once_each(stateful, own), values, of_this_core)

    def _is_missed(self, part: Part) -> bool:
        """Returns whether a resume without this part would go on in another way."""
        assert self.loop
        if part.kind == "iterator":  # one over `tpu.loader` finds its place by itself
            return not (self._state.is_new(part) or part.is_data or self._core.state(Positions))
        if part.path in self._state.assigned:
            return part.path in self.loop.needed or part.path not in self.loop.assigned
        return not part.is_data and (part.kind == "value" or not self._state.is_new(part))

    def missing(self, saved: dict[str, Any]) -> list[str]:
        """Returns lines about what the loop had changed, and the checkpoint could not hold."""
        found = {path: why for core in saved["cores"] for path, why in core.get("loop", {}).get("missing", {}).items()}
        lines = [f"The loop changes `{path}`, which a checkpoint cannot restore: {why}." for path, why in found.items()]
        return lines if self.loop else []

    def found_stateful(self, passed: Mapping[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        """Returns this loop's objects for the states that the checkpoint holds although nobody passed them."""
        paths = saved["training"]["found"] if saved["training"] and self.loop else ()
        parts = self._inventory(passed).parts if paths else {}
        found = {path: parts[path] for path in paths if path in parts and self._state.can_load(parts[path])}
        self._state.resumed.update(path for path in found if self._is_kept(found[path]))
        return {path: part.value for path, part in found.items() if self._is_kept(part) and path not in passed}

    def restore(self, passed: Mapping[str, Any], saved: dict[str, Any], core: dict[str, Any]) -> list[str]:
        """Puts back the values that the loop had changed.

        `core` is this one's part of the checkpoint. Returns lines about what has no place any more.
        """
        if not (saved["training"] and self.loop and "loop" in core):
            return []
        own, of_core_0, inventory = (
            core["loop"],
            saved["training"]["values"],
            self._inventory(passed, with_batches=True),
        )
        values = {**{path: of_core_0[path] for path in own["shared"] if path in of_core_0}, **own["values"]}
        lines = []
        for path, value in (of_core_0 if core is saved["cores"][0] else values).items():
            try:
                if (part := inventory.parts.get(path) or inventory.parts[value["holder"]]) and self._is_kept(part):
                    self._state.restore(inventory, path, value, self._core.runtime.device, _models(passed))
            except (LookupError, TypeError, ValueError, AttributeError, RuntimeError):
                lines.append(f"The loop had changed `{path}`, which it no longer has in that form.")
        for path, key in own["removed"]:
            if path in inventory.parts and isinstance(holder := inventory.parts[path].value, dict):
                holder.pop(key, None)
        return lines


def _ids(objects: Mapping[str, Any]) -> set[int]:
    return {id(unwrapped(value)) for value in objects.values()}


def _models(objects: Mapping[str, Any]) -> list[Any]:
    return [unwrapped(value) for value in objects.values() if is_model(value)]


def _once_each(objects: dict[str, Any], known: set[int]) -> dict[str, Any]:
    """Returns each unknown object once, under its first path. A scheduler inside another is saved with that."""
    paths = {id(value): path for path, value in reversed(objects.items()) if "._schedulers" not in path}
    return {path: objects[path] for key, path in reversed(paths.items()) if key not in known}


def _size(part: Part, models: list[Any]) -> int:
    """Returns the bytes of the part's tensors. Raises TypeError as storing it would."""
    sizes: list[int] = []
    if not isinstance(part.value, numpy.ndarray) or part.is_data:
        encoded(part.value, lambda tensor: sizes.append(tensor.nbytes), models)
    return sum(sizes)
