"""Follows import aliases, to tell what a piece of code calls."""

import ast
from collections.abc import Container, Iterator, Mapping


def walk(tree: ast.AST, skipped: Container[ast.AST] = ()) -> Iterator[ast.AST]:
    """Yields the nodes as ast.walk does, but in source order and without the subtrees in `skipped`."""
    pending = [tree]
    while pending:
        node = pending.pop()
        yield node
        pending += [child for child in ast.iter_child_nodes(node) if child not in skipped][::-1]


def import_aliases(tree: ast.AST) -> dict[str, str]:
    aliases = {}
    for node in walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                aliases[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            aliases.update({alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names})
    return aliases


def full_name(node: ast.AST, aliases: Mapping[str, str]) -> str:
    """Returns the full dotted name behind an imported one such as `xmp.spawn`, or '' if the name is not imported."""
    if isinstance(node, ast.Name):
        return aliases.get(node.id, "")
    if isinstance(node, ast.Attribute) and (owner := full_name(node.value, aliases)):
        return f"{owner}.{node.attr}"
    return ""
