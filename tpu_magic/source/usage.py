"""What a cell and its notebook code use: it decides the mode, and what the launcher imports ahead."""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType, ModuleType
from typing import Any

from tpu_magic.protocol.job import Mode
from tpu_magic.source.calls import full_name, import_aliases, walk

LAUNCHES = re.compile(
    r"torch_xla\.(distributed\.xla_multiprocessing\.spawn|(torch_xla\.)?launch|_internal\.pjrt\.spawn)"
    r"|accelerate\.(launchers\.)?notebook_launcher"
    r"|(lightning|pytorch_lightning|lightning_fabric)(\.\w+)*\.(Trainer|Fabric)"
)
_USE_SPMD = "torch_xla.runtime.use_spmd"


@dataclass
class Usage:
    """Which parts of libraries the code uses, and so which mode it needs."""

    # Full dotted names of the imported things that the code imports or mentions.
    names: set[str] = field(default_factory=set)
    # Those of them that it calls or passes on, as opposed to naming them in an import or annotation.
    used: set[str] = field(default_factory=set)

    def add_tree(self, tree: ast.AST, values: Mapping[str, Any], unused: Container[ast.AST] = ()) -> None:
        imported = import_aliases(tree)
        aliases = {**{name: _origin(value) for name, value in values.items()}, **imported}
        self.names.update(imported.values())
        for node in walk(tree, unused):
            if isinstance(node, ast.Import):
                self.names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.Call):
                self.used.update(full_name(part, aliases) for part in (node.func, *node.args))
                # `trainer.fit(...)` uses `trainer`.
                self.used.add(full_name(getattr(node.func, "value", node), aliases))
            self.names.add(full_name(node, aliases))

    def add_functions(self, codes: Iterable[CodeType], values: Mapping[str, Any]) -> None:
        for code in codes:
            try:
                tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
            except (OSError, SyntaxError, TypeError):  # made by exec, or a lambda in mid-expression
                continue
            self.add_tree(tree, values)

    def mode(self, environment: Mapping[str, str]) -> Mode:
        if any(LAUNCHES.fullmatch(name) for name in self.used):
            return "once"
        # use_spmd() in an earlier cell leaves nothing behind but this variable.
        return "spmd" if _USE_SPMD in self.used or environment.get("XLA_USE_SPMD") == "1" else "cores"


def _origin(value: Any) -> str:
    """The dotted name of a module, class or function. For `trainer`, that of its class."""
    if isinstance(value, ModuleType):
        return value.__name__
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        value = type(value)
    # A notebook's subclass of Trainer launches just as Trainer does.
    for candidate in getattr(value, "__mro__", [value]):
        if candidate.__module__ != "__main__" and candidate.__module__ in sys.modules:
            return f"{candidate.__module__}.{candidate.__qualname__}"
    return ""
