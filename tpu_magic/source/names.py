"""Finds the notebook names that a cell may read before it assigns them."""

import ast
import copy
import dis
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType

_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True)
class Reads:
    """Holds the names that a cell takes from the notebook, and those that it assigns."""

    # Each name, in order of first use, with the names that are certainly assigned whenever it is used.
    # A notebook function that reads one of those gets the cell's value and not the notebook's.
    needed: dict[str, Container[str]]
    # Read before any assignment at all. `needed` is wider: it allows for a loop that runs zero times.
    inputs: frozenset[str]
    # The cell's functions that nothing refers to.
    unused: tuple[ast.AST, ...]
    # The names that it assigns whichever way it goes, and those that it may assign or delete.
    assigns: frozenset[str]
    may_assign: frozenset[str]
    # Those that it only deletes.
    only_deleted: frozenset[str]


@dataclass(frozen=True)
class _AssignedBefore:
    """Contains the names that are assigned whenever one name, or any that is first read after it, is used."""

    reads_before: Mapping[str, int]
    place: int

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.reads_before.get(name, self.place + 1) <= self.place


def analyse(tree: ast.Module) -> Reads:
    """Returns the names that the cell reads and assigns."""
    careful, hopeful = _Flow(hopeful=False), _Flow(hopeful=True)
    careful.block(tree.body)
    hopeful.block(tree.body)
    reads_before = {**careful.dropped, **careful.assigned}
    unused = [node for nodes in careful.bodies.values() for node in nodes if node not in careful.used]
    names = [node for node in ast.walk(tree) if isinstance(node, ast.Name)]
    deleted = frozenset(node.id for node in names if isinstance(node.ctx, ast.Del))
    loaded = {node.id for node in names if isinstance(node.ctx, ast.Load)}
    loaded |= {getattr(node.target, "id", "") for node in ast.walk(tree) if isinstance(node, ast.AugAssign)}
    return Reads(
        {name: _AssignedBefore(reads_before, place) for place, name in enumerate(careful.reads)},
        frozenset(hopeful.reads),
        tuple(unused),
        frozenset(careful.assigned),
        deleted.union(hopeful.assigned),
        deleted - loaded,
    )


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def global_reads(code: CodeType) -> list[str]:
    names: dict[str, None] = {}
    for block in nested_code(code):
        own = set()
        for instruction in dis.get_instructions(block):
            if instruction.opname == "STORE_NAME":
                own.add(instruction.argval)
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and instruction.argval not in own:
                names[instruction.argval] = None
    return list(names)


def global_writes(code: CodeType) -> list[str]:
    instructions = (instruction for block in nested_code(code) for instruction in dis.get_instructions(block))
    return list(dict.fromkeys(one.argval for one in instructions if one.opname == "STORE_GLOBAL"))


def _body_reads(node: _Function | ast.Lambda) -> list[str]:
    statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node
    module = compile(ast.Module([statement], []), "<cell>", "exec", dont_inherit=True)
    return [name for code in module.co_consts if isinstance(code, CodeType) for name in global_reads(code)]


class _Flow:
    """Walks the cell in the order in which it runs. A function's body counts where its name is used."""

    def __init__(self, hopeful: bool) -> None:
        # A hopeful walk counts a name as assigned if any branch assigns it. A careful one needs all branches to.
        self._hopeful = hopeful
        self.reads: dict[str, None] = {}
        # Each with the number of names that had been read when it was assigned. A branch's are taken off the end.
        self.assigned: dict[str, int] = {}
        # Those that have been taken off since the last read.
        self.dropped: dict[str, int] = {}
        self.bodies: dict[str, list[_Function]] = {}
        self.used: set[ast.AST] = set()
        self._body_reads: dict[ast.AST, list[str]] = {}
        # Reading one of these again would find nothing new.
        self._followed: set[str] = set()

    def block(self, nodes: Iterable[ast.AST | None]) -> None:
        for node in nodes:
            if node is not None:
                self._visit(node)

    def _assign(self, name: str) -> None:
        self.assigned.setdefault(name, len(self.reads))

    def _branch(self, nodes: Iterable[ast.AST | None]) -> dict[str, int]:
        """Walks a branch, and returns the names that it assigns. They do not count as assigned afterwards."""
        count = len(self.assigned)
        self.block(nodes)
        added = dict(self.assigned.popitem() for _ in range(len(self.assigned) - count))
        self.dropped.update(added)
        if not self._followed.isdisjoint(added):
            self._followed.clear()
        return added

    def _either(self, branches: Iterable[Iterable[ast.AST | None]]) -> dict[str, int]:
        """Walks alternative branches, and returns the names that count as assigned after one of them."""
        outcomes = list(map(self._branch, branches))
        if self._hopeful:
            return {name: count for outcome in outcomes for name, count in outcome.items()}
        return {name: count for name, count in outcomes[-1].items() if all(name in other for other in outcomes)}

    def _branches(self, *branches: Iterable[ast.AST | None]) -> None:
        self.assigned.update(self._either(branches))

    def _read(self, name: str) -> None:
        pending = [name]
        while pending:
            if (current := pending.pop()) not in self.assigned:
                self.reads[current] = None
                self.dropped.clear()
            if current not in self._followed:
                self._followed.add(current)
                for body in self.bodies.get(current, ()):
                    self.used.add(body)
                    if body not in self._body_reads:
                        self._body_reads[body] = _body_reads(body)
                    pending += self._body_reads[body]

    def _define(self, node: _Function | ast.ClassDef, bodies: list[_Function]) -> None:
        self.bodies.setdefault(node.name, []).extend(bodies)
        self._assign(node.name)
        if node.name in self._followed:
            self._followed.clear()
        # A decorator or a base class may register it, and call it without the cell naming it again.
        if node.decorator_list or (isinstance(node, ast.ClassDef) and node.keywords):
            self._read(node.name)

    def _class(self, node: ast.ClassDef) -> None:
        self.block([*node.decorator_list, *node.bases, *node.keywords])
        inner = _Flow(self._hopeful)
        inner.block(node.body)
        for name in inner.reads:
            self._read(name)
        self._define(node, [body for bodies in inner.bodies.values() for body in bodies])

    def _visit(self, node: ast.AST) -> None:
        match node:
            case ast.Name(id=name, ctx=ast.Store()):
                self._assign(name)
            case ast.Name(id=name):
                self._read(name)
            case ast.Assign():
                self.block([node.value, *node.targets])
            case ast.AnnAssign():
                self.block([node.annotation, node.value, node.target if node.value else None])
            case ast.AugAssign(target=ast.Name(id=name)):
                self._read(name)
                self.block([node.value, node.target])
            case ast.NamedExpr():
                self.block([node.value, node.target])
            case ast.alias():
                self._assign(node.asname or node.name.partition(".")[0])
            case ast.If():
                self._visit(node.test)
                self._branches(node.body, node.orelse)
            case ast.IfExp():
                self._visit(node.test)
                self._branches([node.body], [node.orelse])
            case ast.BoolOp():
                self._visit(node.values[0])
                self._branches(node.values[1:], [])
            case ast.For() | ast.While():
                self._visit(node.iter if isinstance(node, ast.For) else node.test)
                self._branches([getattr(node, "target", None), *node.body], [])
                self._branches(node.orelse, [])
            case ast.ExceptHandler():
                bound = ast.Name(node.name, ast.Store()) if node.name else None
                self.block([node.type, bound, *node.body])
            case ast.Match():
                self._visit(node.subject)
                self._branches(*([case] for case in node.cases), [])
            case ast.MatchAs(name=str(name)) | ast.MatchStar(name=str(name)) | ast.MatchMapping(rest=str(name)):
                self.block(ast.iter_child_nodes(node))
                self._assign(name)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                parts = [part for loop in node.generators for part in (loop.iter, loop.target, *loop.ifs)]
                results = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
                for name in self._branch([*parts, *results]):
                    del self.dropped[name]  # it is the comprehension's own
            case ast.Lambda():
                self._visit(node.args)
                for name in _body_reads(node):
                    self._read(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self.block([*node.decorator_list, node.args, node.returns])
                self._define(node, [node])
            case ast.ClassDef():
                self._class(node)
            case _ if hasattr(node, "handlers"):  # try, and try* from Python 3.11
                body, handlers, orelse, final = (getattr(node, field) for field in node._fields)
                assigned = self._either([[*body, *orelse], *([handler] for handler in handlers)])
                self.assigned.update(assigned if self._hopeful else {})
                self.block(final)
                for name in assigned:
                    self._assign(name)
            case _:
                self.block(ast.iter_child_nodes(node))


def import_statements(tree: ast.Module) -> dict[str, str]:
    """Returns the import statements for each name that only imports assign, and all in one way."""
    found: dict[str, dict[str, None]] = {}
    ambiguous, pending = set(), list[ast.AST](tree.body)
    while pending:
        match node := pending.pop():
            case ast.Import() | ast.ImportFrom():
                for alias in node.names:
                    name = alias.asname or alias.name.partition(".")[0]
                    single = copy.copy(node)
                    single.names = [alias]
                    own = found.setdefault(name, {})
                    own[ast.unparse(single)] = None
                    # Only `import a.b` and `import a.c` add up.
                    if len(own) > 1 and not all(re.fullmatch(r"import \S+", statement) for statement in own):
                        ambiguous.add(name)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                ambiguous.add(node.name)
            case ast.Name(ctx=ast.Store()):
                ambiguous.add(node.id)
            case _:
                pending += ast.iter_child_nodes(node)
    return {name: "\n".join(own) for name, own in found.items() if name not in ambiguous}
