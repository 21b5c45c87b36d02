"""Finds the statements that change an object in place."""

import ast
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_CHANGING = frozenset(
    "append appendleft extend insert pop popitem popleft remove discard clear update setdefault add sort reverse fill "
    "load_state_dict eval train".split()
)
_ALIASING = (ast.Name, ast.Attribute, ast.Subscript, ast.IfExp)


class Write(NamedTuple):
    """Describes a change of the form `holder.step = ...`, `holder[step] = ...` or `holder.step(...)`."""

    holder: ast.expr
    how: str
    # None for an item whose key is computed.
    step: Any
    # Whether it stands in the cell itself, outside of any loop, condition or function.
    is_certain: bool


def writes_in(tree: ast.Module) -> Iterator[Write]:
    for statement in tree.body:
        is_certain = isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign | ast.Delete | ast.Expr)
        for node in ast.walk(statement):
            match node:
                case ast.Attribute(ctx=ast.Store() | ast.Del()):
                    yield Write(node.value, "attribute", node.attr, is_certain)
                case ast.Subscript(ctx=ast.Store() | ast.Del()):
                    yield Write(
                        node.value,
                        "item",
                        getattr(node.slice, "value", None) if type(node.slice) is ast.Constant else None,
                        is_certain,
                    )
                case ast.Call(func=ast.Attribute(value=holder, attr=name)) if _changes(name):
                    yield Write(holder, "call", name, is_certain and getattr(statement, "value", None) is node)
                case ast.AugAssign(target=ast.Name() as holder):
                    yield Write(holder, "call", "update", is_certain)


def _changes(method: str) -> bool:
    return method in _CHANGING or (method.endswith("_") and not method.startswith("_"))


def root_of(node: ast.expr) -> str:
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return getattr(node, "id", "")


def aliases_in(tree: ast.Module) -> set[str]:
    """Returns the names that may stand for any object that the code reaches, such as parameters and loop variables."""
    found = set()
    for node in ast.walk(tree):
        targets: list[ast.expr] = []
        if isinstance(node, ast.arg):
            found.add(node.arg)
        elif isinstance(node, ast.For | ast.comprehension):
            targets = [node.target]
        elif isinstance(node, ast.Assign) and isinstance(node.value, _ALIASING):
            targets = node.targets
        found.update(
            n.id for target in targets for n in ast.walk(target) if isinstance(n, ast.Name) and type(n.ctx) is ast.Store
        )
    return found


def value_of(node: ast.expr, variables: Mapping[str, Any]) -> Any:
    """Evaluates a name with attributes and constant items, or raises LookupError. It runs none of the user's code."""
    match node:
        case ast.Name(id=name):
            return variables[name]
        case ast.Attribute(value=inner, attr=name):
            holder = value_of(inner, variables)
            if name == "data" and hasattr(type(holder), "untyped_storage"):
                return holder
            tables = (inspect.getattr_static(holder, table, None) for table in ("_modules", "_parameters", "_buffers"))
            own = next((table[name] for table in tables if isinstance(table, dict) and name in table), None)
            if (found := inspect.getattr_static(holder, name, own)) is not None:
                return found
        case ast.Subscript(value=inner, slice=ast.Constant(value=key)):
            holder = value_of(inner, variables)
            if (isinstance(holder, dict) and key in holder) or (type(holder) in (list, tuple) and type(key) is int):
                return holder[key]
    raise LookupError
