"""Reads a training loop's source: what it reads, what it assigns, and what only counts its epochs."""

import ast
import builtins
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from tpu_magic.source.names import analyse

# What such a statement reads does not change the training.
_OUTPUT = re.compile(
    r"(\w+_)?print|display|save\w*|dump|makedirs|mkdir|log|log_\w+|info|debug|warning|write|to_csv|plot"
    r"|add_(scalar|image|text|histogram|figure)s?|set_(description|postfix)\w*"
)
_Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef
_Loop = ast.For | ast.While


@dataclass(frozen=True)
class Code:
    """Describes the code of a loop or a function. Comments and layout do not count."""

    text: str
    # The variables that it reads, and those of them that it does more with than printing or saving.
    names: frozenset[str]
    settings: frozenset[str]
    # The attributes, keys and parameters that it mentions outside of printing and saving.
    words: frozenset[str]


@dataclass(frozen=True)
class Loop:
    """Describes the loop that a checkpoint is in the middle of."""

    code: Code
    # What says how long it goes on, and the last word of each name in that.
    count: ast.expr | None
    count_words: frozenset[str]
    # The variables that it assigns; those that a later epoch or later code needs; and those that one batch does.
    assigned: frozenset[str]
    needed: frozenset[str]
    of_one_batch: frozenset[str]
    # Those that it steps through or that are assigned after `tpu.resume`; and those that the code handles there.
    own: frozenset[str]
    handled: frozenset[str]
    # Whether it starts at the resumed position. Any other loop skips ahead in a way of its own.
    starts_there: bool


@functools.lru_cache(maxsize=64)
def _tree(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return ast.Module([], [])


def _walk(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (part for node in nodes for part in ast.walk(node))


def _names(nodes: Iterable[ast.AST], kind: type = ast.expr_context) -> frozenset[str]:
    return frozenset(node.id for node in _walk(nodes) if isinstance(node, ast.Name) and isinstance(node.ctx, kind))


def _called(node: ast.AST) -> str:
    return (getattr(node.func, "attr", "") or getattr(node.func, "id", "")) if isinstance(node, ast.Call) else ""


def _is_output(node: ast.AST) -> bool:
    if isinstance(node, ast.Call) and _called(node) == "open":
        return any(isinstance(mode, ast.Constant) and re.match("[wa]", str(mode.value)) for mode in node.args[1:2])
    return isinstance(node, ast.Expr) and bool(_OUTPUT.fullmatch(_called(node.value)))


def _code(nodes: list[ast.AST]) -> Code:
    settings, words, pending = set(), set(), list(nodes)
    while pending:
        match node := pending.pop():
            case ast.Name(id=name):
                settings.add(name)
            case ast.Attribute(attr=word) | ast.Constant(value=str(word)) | ast.arg(arg=word):
                words.add(word)
        if not _is_output(node):
            pending += ast.iter_child_nodes(node)
        elif isinstance(node, ast.Expr):  # the result of a call inside is only shown, but the call may train
            pending += (call for call in _walk(ast.iter_child_nodes(node.value)) if _is_own_call(call))
    return Code("\n".join(map(ast.unparse, nodes)), _names(nodes), frozenset(settings), frozenset(words))


def _is_own_call(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and not hasattr(builtins, node.func.id)


@functools.lru_cache(maxsize=1024)
def function_code(source: str, first_line: int) -> Code | None:
    functions = (node for node in ast.walk(_tree(source)) if isinstance(node, ast.FunctionDef | ast.Lambda))
    found: list[ast.AST] = [
        node
        for node in functions
        if min(part.lineno for part in (node, *getattr(node, "decorator_list", ()))) == first_line
    ]
    return _code(found) if found else None


def _around(source: str, line: int) -> tuple[_Scope, list[tuple[list[ast.stmt], int]]]:
    """Returns the function that the line is in, and from there inwards, each block with the place of its statement."""
    scope: _Scope = _tree(source)
    node: ast.AST = scope
    chain: list[tuple[list[ast.stmt], int]] = []
    while True:
        blocks = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
        blocks += [part.body for name in ("handlers", "cases") for part in getattr(node, name, [])]
        places = ((block, at) for block in blocks for at, statement in enumerate(block) if _spans(statement, line))
        if (place := next(places, None)) is None:
            return scope, chain
        chain, node = [*chain, place], place[0][place[1]]
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            scope, chain = node, []
        elif isinstance(node, ast.For) and _spans(node.iter, line):  # its body may be on the same line
            return scope, chain


def _spans(node: ast.stmt | ast.expr, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or 0)


def outer_counters(source: str, line: int) -> frozenset[str]:
    """Returns the variables of the `for` loops whose body the line is in, such as `fold`."""
    statements = [block[at] for block, at in _around(source, line)[1][:-1]]
    return _names(node.target for node in statements if isinstance(node, ast.For))


def epochs_loop(source: str, line: int) -> Loop | None:
    """Returns the `for` loop that takes its next epoch on this line, unless it only yields that on."""
    scope, chain = _around(source, line)
    loop = chain[-1][0][chain[-1][1]] if chain else None
    if not isinstance(loop, ast.For) or any(isinstance(node, ast.Yield) for node in _walk(loop.body)):
        return None
    calls = (node for node in ast.walk(scope) if isinstance(node, ast.Call) and _called(node) == "epochs" and node.args)
    count = next((call.args[0] for call in calls if _spans(call, line) or isinstance(loop.iter, ast.Name)), None)
    return _loop(scope, [], loop, count or ast.Constant(None), frozenset(), starts_there=True)


def resumed_loop(source: str, line: int, saves: Callable[[frozenset[str]], bool]) -> Loop | None:
    """Returns the loop for a `tpu.resume` on this line: the first statement from there on that checkpoints.

    `saves` says whether one of these variables is a function that does.
    """
    scope, chain = _around(source, line)
    if not chain:
        return None
    resuming = chain[-1][0][chain[-1][1]]
    following = [statement for block, at in reversed(chain) for statement in block[at + 1 :]]
    between: list[ast.stmt] = []
    for statement in [resuming, *following] if isinstance(resuming, _Loop) else following:
        if _checkpoints(statement, saves):
            header = [getattr(statement, "iter", None) or getattr(statement, "test", statement)]
            starts_there = statement is resuming or bool(_names(header) & _names([resuming, *between], ast.Store))
            own = _names([] if statement is resuming else [resuming, *between], ast.Store)
            return _loop(scope, between, statement, _count_of(statement), own, starts_there=starts_there)
        between.append(statement)
    return None


def checkpointed_loop(source: str, line: int) -> Loop | None:
    """Returns the outermost loop around a `tpu.checkpoint` on this line, where no resume came before."""
    scope, chain = _around(source, line)
    loop = next((block[at] for block, at in chain if isinstance(block[at], _Loop)), None)
    return _loop(scope, [], loop, _count_of(loop), frozenset(), starts_there=False) if loop else None


def _checkpoints(statement: ast.stmt, saves: Callable[[frozenset[str]], bool]) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return False
    return any(_called(node) == "checkpoint" for node in ast.walk(statement)) or saves(_names([statement]))


def _count_of(loop: ast.stmt) -> ast.expr | None:
    if isinstance(loop, ast.While):
        return loop.test.comparators[-1] if isinstance(loop.test, ast.Compare) else None
    heads = ast.walk(loop.iter) if isinstance(loop, ast.For) else ()
    ranges = (node for node in heads if isinstance(node, ast.Call) and _called(node) in ("range", "trange"))
    return next((call.args[:2][-1] for call in ranges if call.args), None)


def _last_words(count: ast.expr | None) -> Iterator[str]:
    match count:
        case ast.Name(id=word) | ast.Attribute(attr=word) | ast.Subscript(slice=ast.Constant(value=str(word))):
            yield word
        case ast.BinOp():
            yield from (*_last_words(count.left), *_last_words(count.right))
        case ast.Call(func=ast.Name(id="int"), args=[inner]):
            yield from _last_words(inner)


def _loop(
    scope: _Scope,
    before: list[ast.stmt],
    loop: ast.stmt,
    count: ast.expr | None,
    own: frozenset[str],
    *,
    starts_there: bool,
) -> Loop:
    body = loop.body if isinstance(loop, _Loop) else [loop]
    header = [loop.iter] if isinstance(loop, ast.For) and not count and not isinstance(loop.iter, ast.Tuple) else []
    reads = analyse(ast.Module(body, []))
    after = [node for node in ast.walk(scope) if getattr(node, "lineno", 0) > (loop.end_lineno or 0)]
    read_later = {node.id for node in after if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    inner = [node for node in _walk(body) if isinstance(node, _Loop)]
    return Loop(
        _code([*(node for node in before if not _is_output(node)), *header, *body]),
        count,
        frozenset(_last_words(count)),
        reads.may_assign,
        needed=reads.may_assign & (reads.inputs | (read_later - reads.assigns - _names(inner, ast.Store))),
        of_one_batch=_names(inner, ast.Store) - reads.inputs - read_later,
        own=own | _names([loop.target] if isinstance(loop, ast.For) else []),
        handled=_names(node for node in before if not _is_output(node)),
        starts_there=starts_there,
    )
