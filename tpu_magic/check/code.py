"""Finds faults in a notebook's Python, without running it."""

import ast
import re
from collections.abc import Callable, Iterator

from tpu_magic.check.cells import CodeCell
from tpu_magic.check.findings import Edit, Finding
from tpu_magic.check.recipes import STALE
from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.source.calls import full_name, import_aliases, walk
from tpu_magic.source.usage import LAUNCHES

_XM, _XR = "torch_xla.core.xla_model.", "torch_xla.runtime."
_SPAWN = "torch_xla.distributed.xla_multiprocessing.spawn"
# With the call in torch_xla.runtime that replaces each, if one does.
_REMOVED = {
    f"{_XM}xrt_world_size": "world_size",
    f"{_XM}get_ordinal": "global_ordinal",
    **dict.fromkeys([f"{_XM}parse_xla_device", f"{_XR}using_pjrt", f"{_XR}requires_pjrt", f"{_XR}xla_device"], ""),
}
_STARTS_RUNTIME = re.compile(
    r"torch_xla\.(device|devices|device_count|real_devices|sync|manual_seed|debug\.metrics\.metrics_report)"
    r"|torch_xla\.runtime\.(world_size|global_ordinal|local_ordinal|process_index|\w+_device_count)"
    r"|torch_xla\.core\.xla_model\.(xla_device|get_xla_supported_devices|xrt_world_size|get_ordinal|mark_step"
    r"|is_master_ordinal|master_print|get_memory_info|set_rng_state|wait_device_ops)"
    r"|transformers\.\w*TrainingArguments|accelerate\.Accelerator"
)
_COLLECTIVE = re.compile(
    r"torch_xla\.core\.xla_model\.(all_reduce|all_gather|all_to_all|reduce_scatter|rendezvous|mesh_reduce"
    r"|optimizer_step|reduce_gradients|collective_broadcast|broadcast_master_param|do_on_ordinals)"
    r"|torch\.distributed\.(all_reduce|all_gather\w*|broadcast|reduce_scatter\w*)"
    r"|tpu_magic\.tpu\.(gather|checkpoint|resume|replicate)"
)
_IS_MASTER = re.compile(r"is_master\w*|is_(local_)?main_process|is_global_zero|is_world_process_zero")
_RANK = re.compile(r"(\w+_)?(rank|ordinal)|process_index")
_SHELL_CALLS = re.compile(r"os\.system|subprocess\.\w+")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


def _last_word(node: ast.AST) -> str:
    node = node.func if isinstance(node, ast.Call) else node
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


class CodeChecker:
    """Looks for known faults in the Python of all cells together."""

    def __init__(self, cells: list[CodeCell]) -> None:
        self._cells = cells
        self._functions = {n.name: n for cell in cells for n in walk(cell.tree) if isinstance(n, _Function)}
        self._numbers = {
            ast.unparse(node.targets[0]): node.value
            for cell in cells
            for node in walk(cell.tree)
            if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
        }
        # A function may use an import from a later cell; where a name is imported twice, the latest so far wins.
        self._aliases = {"tpu": "tpu_magic.tpu"}
        for cell in reversed(cells):
            self._aliases.update(import_aliases(cell.tree))
        # The parameter in which a spawned function gets its rank.
        spawned = (_last_word(n.args[0]) for c in cells for n in walk(c.tree) if self._is_launch(n) and n.args)  # type: ignore[attr-defined]
        self._rank_names = {a.arg for f in spawned if f in self._functions for a in self._functions[f].args.args[:1]}

    def _name(self, node: ast.AST) -> str:
        return full_name(node.func if isinstance(node, ast.Call) else node, self._aliases)

    def _is_launch(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call) or not LAUNCHES.fullmatch(name := self._name(node)):
            return False
        is_lightning = name.endswith(("Trainer", "Fabric"))
        return not is_lightning or bool(re.search(r"tpu|xla", ast.unparse(node), re.I))

    def _starts_runtime(self, node: ast.AST) -> bool:
        if not isinstance(node, ast.Call):
            return False
        places = [
            *(node.args if _last_word(node) == "to" else ()),
            *(k.value for k in node.keywords if k.arg == "device"),
        ]
        on_xla = any(isinstance(p, ast.Constant) and str(p.value).partition(":")[0] == "xla" for p in places)
        return on_xla or bool(_STARTS_RUNTIME.fullmatch(self._name(node)))

    def _executed(
        self, roots: list[ast.stmt], wanted: Callable[[ast.AST], bool], seen: tuple[str, ...] = ()
    ) -> list[ast.AST]:
        """The calls among `roots` that are wanted, or that lead to such a call in a notebook function."""
        block = ast.Module(roots, [])
        found = []
        for node in walk(block, {n for n in walk(block) if isinstance(n, _Function | ast.Lambda)}):
            name = node.func.id if isinstance(node, ast.Call) and isinstance(node.func, ast.Name) else ""
            followed = name in self._functions and name not in seen and len(seen) < 4
            if wanted(node) or (followed and self._executed(self._functions[name].body, wanted, (*seen, name))):
                found.append(node)
        return found

    def launches(self, cell: CodeCell) -> list[ast.AST]:
        return [] if cell.magic == "writefile" else self._executed(cell.tree.body, self._is_launch)

    def check(self) -> Iterator[Finding]:
        for cell in self._cells:
            self._aliases.update(import_aliases(cell.tree))
            for node in walk(cell.tree):
                yield from self._settings(cell, node)
                yield from self._master_only(cell, node)
                if not cell.is_watched:  # inside a run, these work
                    yield from self._removed(cell, node)
                    yield from self._process_count(cell, node)
            yield from self._early_device(cell)

    def _settings(self, cell: CodeCell, node: ast.AST) -> Iterator[Finding]:
        if not isinstance(node, ast.Assign | ast.Expr | ast.Assert):
            return
        for part in walk(node):
            name = self._name(part.value if isinstance(part, ast.Subscript) else part)
            inner = walk(part) if name else ()
            words = [c.value for c in inner if isinstance(c, ast.Constant) and isinstance(c.value, str)]
            diagnosis = None
            if isinstance(part, ast.Call) and _SHELL_CALLS.fullmatch(name) and (stale := STALE.search(" ".join(words))):
                diagnosis = finding(
                    "stale-install-recipe", f"`{stale[0]}` belongs to an install recipe that no longer works."
                )
            elif isinstance(part, ast.Subscript | ast.Call) and re.fullmatch(
                r"os\.(environ(\.setdefault|\.update)?|putenv)", name
            ):
                if key := next((word for word in words if re.fullmatch(r"XRT_\w+|COLAB_TPU_ADDR", word)), None):
                    diagnosis = finding("legacy-xrt", f"{key} is for the XRT runtime, which torch_xla dropped in 2.1.")
            if diagnosis:
                # Dropping `address = os.environ[...]` would break whatever uses `address`.
                binds = isinstance(node, ast.Assign) and not isinstance(node.targets[0], ast.Subscript)
                yield Finding(cell.number, node.lineno, diagnosis, None if binds else _dropping(cell, node))
                return

    def _removed(self, cell: CodeCell, node: ast.AST) -> Iterator[Finding]:
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                if (name := f"{node.module}.{alias.name}") in _REMOVED:
                    only = _dropping(cell, node) if len(node.names) == 1 and _REMOVED[name] else None
                    yield Finding(
                        cell.number, node.lineno, finding("removed-api", f"torch_xla has removed {alias.name}."), only
                    )
        elif isinstance(node, ast.Attribute | ast.Name) and (name := self._name(node)) in _REMOVED:
            new = _REMOVED[name]
            fix = f"use `xr.{new}()`, after `import torch_xla.runtime as xr`." if new else "remove the call."
            alias_is_free = self._aliases.get("xr", _XR[:-1]) == _XR[:-1]
            module, statement = (
                ("xr", f"import {_XR[:-1]} as xr") if alias_is_free else (_XR[:-1], f"import {_XR[:-1]}")
            )
            edit = _replacing(cell, node, f"{module}.{new}", statement) if new else None
            diagnosis = finding("removed-api", f"torch_xla has removed {ast.unparse(node)}.", fix=fix)
            yield Finding(cell.number, node.lineno, diagnosis, edit)

    def _process_count(self, cell: CodeCell, node: ast.AST) -> Iterator[Finding]:
        if isinstance(node, ast.Call) and self._name(node) == _SPAWN:
            for given in (*node.args[2:3], *(keyword.value for keyword in node.keywords if keyword.arg == "nprocs")):
                count = getattr(self._numbers.get(ast.unparse(given), given), "value", None)
                if isinstance(count, int) and count != 1:
                    diagnosis = finding("nprocs-unsupported", f"nprocs={count} raises from torch_xla 2.6 on.")
                    yield Finding(cell.number, given.lineno, diagnosis, _replacing(cell, given, "None"))

    def _early_device(self, cell: CodeCell) -> Iterator[Finding]:
        """A watched cell has processes of its own, so it can spoil only its own spawn."""
        later = [other for other in self._cells if other.number > cell.number and not cell.is_watched]
        own = [getattr(launch, "lineno", 0) for launch in self.launches(cell)]
        touches = [] if cell.magic == "writefile" else self._executed(cell.tree.body, self._starts_runtime)
        spoils_later = bool(touches) and any(other.is_watched or self.launches(other) for other in later)
        for touch in touches:
            line = getattr(touch, "lineno", 0)
            if spoils_later or any(line < launch for launch in own):
                message = f"`{ast.unparse(touch)[:80]}` takes the chips before the spawn can."
                fix = "move it into the function that is spawned, or into the `%%tpu_train` cell."
                yield Finding(cell.number, line, finding("runtime-initialized", message, fix=fix))

    def _singles_out_a_core(self, test: ast.AST) -> bool:
        if isinstance(test, ast.BoolOp):
            return any(map(self._singles_out_a_core, test.values))
        if isinstance(test, ast.UnaryOp):
            return self._singles_out_a_core(test.operand)
        if isinstance(test, ast.Compare) and isinstance(test.ops[0], ast.Eq | ast.NotEq | ast.Gt):
            words = [_last_word(side) for side in (test.left, test.comparators[0])]
            is_rank = any(_RANK.fullmatch(word) or word in self._rank_names for word in words)
            return is_rank and any(isinstance(side, ast.Constant) for side in (test.left, test.comparators[0]))
        return bool(_IS_MASTER.fullmatch(_last_word(test)))

    def _master_only(self, cell: CodeCell, node: ast.AST) -> Iterator[Finding]:
        def is_collective(call: ast.AST) -> bool:
            named = _COLLECTIVE.fullmatch(self._name(call)) or _last_word(call) == "wait_for_everyone"
            return isinstance(call, ast.Call) and bool(named)

        if isinstance(node, ast.If) and self._singles_out_a_core(node.test):
            branches = [self._executed(branch, is_collective) for branch in (node.body, node.orelse)]
            # "Core 0 downloads while the rest wait" is two ifs, with one rendezvous of the same tag in each.
            for call in [] if all(branches) else branches[0] + branches[1]:
                if not self._has_counterpart(cell, node, call):
                    message = f"Only some cores call `{ast.unparse(call)[:80]}`, so they will wait for ever."
                    yield Finding(cell.number, getattr(call, "lineno", 0), finding("collective-mismatch", message))

    def _has_counterpart(self, cell: CodeCell, condition: ast.If, call: ast.AST) -> bool:
        others = (n for n in walk(cell.tree) if isinstance(n, ast.If) and self._singles_out_a_core(n.test))
        opposite = (other for other in others if ast.dump(other.test) != ast.dump(condition.test))
        same = (n for other in opposite for n in walk(other) if isinstance(n, ast.Call) and n is not call)
        return any(ast.dump(twin) == ast.dump(call) for twin in same)


def _replacing(cell: CodeCell, node: ast.expr | ast.stmt, text: str, needs_import: str = "") -> Edit:
    def position(line: int, byte: int) -> tuple[int, int]:
        return line, len(cell.lines[line - 1].encode(errors="replace")[:byte].decode(errors="replace"))

    end = position(node.end_lineno or node.lineno, node.end_col_offset or 0)
    return Edit(position(node.lineno, node.col_offset), end, text, needs_import)


def _dropping(cell: CodeCell, statement: ast.stmt) -> Edit:
    edit = _replacing(cell, statement, "pass")
    if cell.lines[edit.end[0] - 1][edit.end[1] :].lstrip().startswith(";"):
        return edit
    return Edit(edit.start, edit.end, f"{'pass  ' if statement.col_offset else ''}# {ast.unparse(statement)}")
