"""Finds, in the notebook's code, the writes that leave no trace but matter to kept cores.

After a failed cell has filled `history` on the cores, `history.clear()` finds the notebook's list empty already.
"""

import ast
import contextlib
import inspect
import textwrap
from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import Any

from tpu_magic.source.writes import Write, aliases_in, root_of, value_of, writes_in
from tpu_magic.transfer.kept.diff import ORDER, is_tensor, parts_of
from tpu_magic.transfer.kept.known_variables import EVERY_PART, KnownVariables
from tpu_magic.transfer.models import is_model, is_trained
from tpu_magic.transfer.object_graph import is_definition, new_objects


def _objects_in(values: Iterable[Any]) -> list[Any]:
    return list(new_objects({"all": tuple(values)}, (), "").values())


def force(known_variables: KnownVariables, values: Iterable[Any]) -> None:
    """Marks these values so that the cores get every part as the notebook has it, whatever they have changed."""
    keys = known_variables.keys_by_id() if known_variables.ahead else {}
    for part in _objects_in(values) if keys else ():
        if (key := keys.get(id(part))) in known_variables.ahead:
            known_variables.written[key] = {EVERY_PART}


def note_writes(known_variables: KnownVariables, tree: ast.Module, variables: Mapping[str, Any]) -> None:
    """Reads an ordinary cell that has run. Its certain writes will be sent, and its possible ones are doubted."""
    theirs = {name for name, variable in known_variables.items() if variable.sync_state != "alike"}
    if not (known_variables.ahead or theirs):
        return
    ahead = {identity: key for identity, key in known_variables.keys_by_id().items() if key in known_variables.ahead}
    trees, reached = _with_functions(tree, variables)
    for name in theirs & {node.id for code in trees for node in ast.walk(code) if isinstance(node, ast.Name)}:
        known_variables[name].is_mentioned = True
    known_variables.visited.update(ahead[id(part)] for part in reached if id(part) in ahead)
    for code in trees if ahead else ():
        aliases = aliases_in(code)
        for write in writes_in(code):
            if root_of(write.holder) in aliases:
                _doubt(known_variables, ahead, write, reached)
                continue
            try:
                holder = value_of(write.holder, variables)
            except LookupError:
                _doubt(known_variables, ahead, write, _objects_in([variables.get(root_of(write.holder))]))
            else:
                if write.is_certain:
                    _note(known_variables, ahead, write, holder)
                else:
                    _doubt(known_variables, ahead, write, [holder])


def _with_functions(tree: ast.Module, variables: Mapping[str, Any]) -> tuple[list[ast.Module], list[Any]]:
    """Returns the trees of the cell and of the notebook's functions that it may call, and all that they may reach."""
    trees, reached, words = [tree], dict[int, Any](), set[str]()
    followed: set[int] = set()
    for code in trees:
        nodes = list(ast.walk(code))
        words.update(getattr(node, "attr", None) or getattr(node, "id", "") for node in nodes)
        named = (variables[node.id] for node in nodes if isinstance(node, ast.Name) and node.id in variables)
        reached.update({id(part): part for part in _objects_in(value for value in named if id(value) not in reached)})
        for function in [
            part for part in reached.values() if isinstance(part, FunctionType) and id(part) not in followed
        ]:
            if function.__name__ in words and is_definition(function):
                followed.add(id(function))
                with contextlib.suppress(OSError, SyntaxError):
                    trees.append(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return trees, list(reached.values())


def _note(known_variables: KnownVariables, ahead: Mapping[int, int], write: Write, holder: Any) -> None:
    if write.step == "load_state_dict" and not is_model(holder):  # a model's weights show by themselves
        return force(known_variables, [holder])
    if write.step in ("eval", "train") and write.how == "call":
        return _note_modes(known_variables, ahead, [holder])
    if (key := ahead.get(id(holder))) is None:
        return
    parts, written = parts_of(holder), known_variables.written.setdefault(key, set())
    if write.how == "attribute" and not is_tensor(holder):
        written.update({write.step} & parts.keys())
    elif ORDER in parts and write.how == "item" and write.step is not None:
        written.add((write.step,))
    elif ORDER in parts and write.step != "clear":
        known_variables.doubted.add(key)
    elif parts.keys() & {"items", "data", ORDER}:
        written.add(EVERY_PART)


def _note_modes(known_variables: KnownVariables, ahead: Mapping[int, int], objects: list[Any]) -> None:
    for layer in (layer for model in filter(is_model, objects) for layer in model.modules()):
        if id(layer) in ahead:
            known_variables.written.setdefault(ahead[id(layer)], set()).add("training")


def _doubt(known_variables: KnownVariables, ahead: Mapping[int, int], write: Write, objects: list[Any]) -> None:
    """Marks as doubted those of the `objects` that this kind of write may have changed."""
    if write.step in ("eval", "train") and write.how == "call":
        return _note_modes(known_variables, ahead, objects)
    of_trained = set(map(id, _objects_in(filter(is_trained, objects))))
    # Any other write to a tensor raises its version.
    is_unseen = any(getattr(node, "attr", "") in ("data", "numpy") for node in ast.walk(write.holder))
    for value in objects:
        if is_tensor(value) or (id(value) in of_trained and len(objects) > 1):
            fits = is_unseen and is_tensor(value)
        elif write.how == "attribute":
            fits = write.step in getattr(value, "__dict__", ())
        else:
            fits = hasattr(type(value), "__setitem__" if write.how == "item" else write.step) and not is_model(value)
        if fits and id(value) in ahead:
            known_variables.doubted.add(ahead[id(value)])
