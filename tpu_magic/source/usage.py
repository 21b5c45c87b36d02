"""Finds what a cell and its notebook code use. That decides the mode, and what the launcher imports ahead."""

import ast
import dis
import inspect
import linecache
import os
import re
import sys
import tokenize
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from tpu_magic.protocol.frames import is_library
from tpu_magic.protocol.job import Mode
from tpu_magic.source import per_core
from tpu_magic.source.calls import full_name, import_aliases, walk

LAUNCHES = re.compile(
    r"torch_xla\.(distributed\.xla_multiprocessing\.spawn|(torch_xla\.)?launch|_internal\.pjrt\.spawn)"
    r"|accelerate\.(launchers\.)?notebook_launcher"
    r"|(lightning|pytorch_lightning|lightning_fabric)(\.\w+)*\.(Trainer|Fabric)"
)
_USE_SPMD = "torch_xla.runtime.use_spmd"
_NEEDS_SPMD = re.compile(r"torch_xla[\w.]*\.(use_spmd|mark_sharding|SpmdFullyShardedDataParallel)")
# The Trainer's setting for FSDP over SPMD.
_FSDP_V2 = "xla_fsdp_v2"
# A cell has `tpu` without importing it.
TPU = "tpu_magic.tpu"
_MOST_MODULES = 200


@dataclass
class Usage:
    """Gathers which parts of libraries the code uses, and so which mode it needs."""

    # Full dotted names of the imported things that the code imports or mentions.
    names: set[str] = field(default_factory=set)
    # Those of them that it calls or passes on, as opposed to naming them in an import or annotation.
    used: set[str] = field(default_factory=set)
    # Those without which it cannot run, as opposed to what it imports under an `if` or a `try`.
    required: set[str] = field(default_factory=set)
    # Of `names`, those that the code mentions beyond importing them.
    mentioned: set[str] = field(default_factory=set)
    # Every variable and attribute that it names.
    identifiers: set[str] = field(default_factory=set)
    reads_a_ranks_variable: bool = False
    slices_by_rank: bool = False

    def add_tree(self, tree: ast.AST, values: Mapping[str, Any], unused: Container[ast.AST] = ()) -> None:
        imported = import_aliases(tree)
        aliases = {**_origins(values), **imported}
        self.names.update(imported.values())
        self.required.update(_unconditional_imports(tree))
        for node in walk(tree, unused):
            if isinstance(node, ast.Import):
                self.names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.Call):
                self.used.update(full_name(part, aliases) for part in (node.func, *node.args))
                # `trainer.fit(...)` uses `trainer`.
                self.used.add(full_name(getattr(node.func, "value", node), aliases))
            if _turns_on_fsdp_v2(node):
                self.used.add(_USE_SPMD)
            elif isinstance(node, ast.Name) and type(value := values.get(node.id)) is dict and value.get(_FSDP_V2):
                self.used.add(_USE_SPMD)
            self.names.add(name := full_name(node, aliases))
            self.mentioned.add(name)
            self.identifiers.add(getattr(node, "id", None) or getattr(node, "attr", ""))
            self.reads_a_ranks_variable |= per_core.reads_a_ranks_variable(node)
            self.slices_by_rank |= per_core.slices_by_rank(node)

    def add_own_modules(self, path: list[str]) -> None:
        """Adds the user's own files that the code imports, which may speak of cores too. None of them is run."""
        pending, seen = set(self.names), set[str]()
        while pending and len(seen) < _MOST_MODULES:
            for file, package in _own_files(pending.pop(), path):
                if file not in seen:
                    seen.add(file)
                    inner = _usage_of_file(file, package)
                    pending |= inner.names
                    self.mentioned |= inner.mentioned
                    self.identifiers |= inner.identifiers
                    self.reads_a_ranks_variable |= inner.reads_a_ranks_variable
                    self.slices_by_rank |= inner.slices_by_rank

    def add_held(self, functions: Iterable[str]) -> None:
        """Adds the library functions that the inputs hold under no variable, as in an attribute or a partial."""
        self.used.update(name for name in functions if LAUNCHES.fullmatch(name))

    def add_functions(self, codes: Iterable[CodeType], values: Mapping[str, Any]) -> None:
        for code in codes:
            try:
                # Not inspect.getsource, which goes through every module that is loaded.
                source = "".join(inspect.getblock(linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]))
                # Not by dedenting: a comment or a string may reach the margin.
                tree = ast.parse(f"if True:\n{source}" if source[0].isspace() else source)
            except (IndexError, SyntaxError, tokenize.TokenError):  # made by exec, or a lambda in mid-expression
                self.mentioned.update(_names_in_bytecode(code, _origins(values)))
                continue
            required = set(self.required)  # the function may never be called
            self.add_tree(tree, values)
            self.required = required

    def mode(self, environment: Mapping[str, str]) -> Mode:
        if any(LAUNCHES.fullmatch(name) for name in self.used):
            return "once"
        # use_spmd() in an earlier cell leaves nothing behind but this variable.
        is_spmd = any(map(_NEEDS_SPMD.fullmatch, self.used)) or environment.get("XLA_USE_SPMD") == "1"
        return "spmd" if is_spmd else "cores" if self.speaks_of_cores() else "single"

    def speaks_of_cores(self) -> bool:
        return self.reads_a_ranks_variable or per_core.names_cores(self.mentioned)


def _own_files(name: str, path: list[str]) -> Iterator[tuple[str, str]]:
    """Yields the file of each module along a dotted name, with its package, unless they are a library's."""
    parts = name.split(".")
    if parts[0] in sys.stdlib_module_names or is_library(getattr(sys.modules.get(parts[0]), "__file__", None) or ""):
        return
    for count, part in enumerate(parts, 1):
        spec = PathFinder.find_spec(part, path) if part else None
        if spec is None or is_library(spec.origin or ""):
            return
        path = list(spec.submodule_search_locations or ())
        if spec.origin and spec.origin.endswith(".py"):
            yield os.path.abspath(spec.origin), ".".join(parts[: count if path else count - 1])


def _usage_of_file(file: str, package: str) -> Usage:
    usage = Usage()
    try:
        tree = ast.parse(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):  # the run's own import will say so
        return usage
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = package.split(".")[: package.count(".") + 2 - node.level]
            node.module, node.level = ".".join(filter(None, [*base, node.module])), 0
    usage.add_tree(tree, {})
    return usage


def _unconditional_imports(tree: ast.AST) -> Iterator[str]:
    for statement in getattr(tree, "body", ()):
        if isinstance(statement, ast.Import):
            yield from (alias.name for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            yield statement.module


def _turns_on_fsdp_v2(node: ast.AST) -> bool:
    settings: list[tuple[Any, ast.expr]] = []
    if isinstance(node, ast.Dict):
        settings = [(getattr(key, "value", None), value) for key, value in zip(node.keys, node.values, strict=True)]
    elif isinstance(node, ast.keyword):
        settings = [(node.arg, node.value)]
    elif isinstance(node, ast.Assign) and isinstance(target := node.targets[0], ast.Subscript):
        settings = [(getattr(target.slice, "value", None), node.value)]
    return any(key == _FSDP_V2 and getattr(value, "value", True) for key, value in settings)


def _names_in_bytecode(code: CodeType, aliases: Mapping[str, str]) -> Iterator[str]:
    """Yields the full names of the globals that a function reads, with their attributes."""
    name = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            name = aliases.get(instruction.argval, "")
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and name:
            name += f".{instruction.argval}"
        else:
            name = ""
        yield name


def _origins(values: Mapping[str, Any]) -> dict[str, str]:
    return {"tpu": TPU, **{name: _origin(value) for name, value in values.items()}}


def _origin(value: Any) -> str:
    """Returns the dotted name of a module, class or function. An instance such as `trainer` gets that of its class."""
    if isinstance(value, ModuleType):
        return value.__name__
    if type(value).__module__ == "tpu_magic.worker.api":
        return TPU
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        value = type(value)
    # A notebook's subclass of Trainer launches just as Trainer does.
    for candidate in getattr(value, "__mro__", [value]):
        if candidate.__module__ != "__main__" and candidate.__module__ in sys.modules:
            return f"{candidate.__module__}.{candidate.__qualname__}"
    return ""
