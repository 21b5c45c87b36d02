"""Writes tpu_magic/diagnosis/removed_names.py by comparing the releases in a git clone of pytorch/xla."""

from __future__ import annotations

import ast
import io
import json
import re
import subprocess
import sys
import tarfile
import warnings
from collections.abc import Iterator
from pathlib import Path

TARGET = Path(__file__).parents[1] / "tpu_magic/diagnosis/removed_names.py"


def bound(statements: list[ast.stmt], *, with_imports: bool) -> Iterator[str]:
    for node in statements:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from (part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name))
        elif isinstance(node, ast.Import | ast.ImportFrom):
            yield from (alias.asname or alias.name for alias in node.names if with_imports)
        elif isinstance(node, ast.If | ast.Try):
            yield from bound(node.body + node.orelse, with_imports=with_imports)


def names_in(clone: str, tag: str) -> tuple[set[str], set[str]]:
    """The public modules and what they define; and all that can be reached, imports included."""
    archive = subprocess.run(["git", "-C", clone, "archive", tag, "torch_xla"], capture_output=True, check=True).stdout
    defined, reachable, stars = set[str](), set[str](), list[tuple[str, str]]()
    with tarfile.open(fileobj=io.BytesIO(archive)) as files, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for member in files:
            if member.name.endswith(".py") and (file := files.extractfile(member)):
                module, body = (
                    re.sub(r"(/__init__)?\.py", "", member.name).replace("/", "."),
                    ast.parse(file.read()).body,
                )
                defined |= {module, *(f"{module}.{name}" for name in bound(body, with_imports=False))}
                reachable |= {module, *(f"{module}.{name}" for name in bound(body, with_imports=True))}
                for node in body:
                    if member.name.endswith("__init__.py") and isinstance(node, ast.ImportFrom) and node.level:
                        defined |= {f"{module}.{alias.name}" for alias in node.names if alias.name != "*"}
                    if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                        stars.append((module, f"{module}.{node.module}" if node.level else str(node.module)))
    for module, source in stars:
        reachable |= {module + name[len(source) :] for name in reachable if name.rpartition(".")[0] == source}
    reachable |= {name.rpartition(".")[0] for name in reachable}  # packages with no __init__.py
    return {name for name in defined if "._" not in name and not name.endswith((".logger", ".log"))}, reachable


def main(clone: str) -> None:
    tags = subprocess.run(["git", "-C", clone, "tag"], capture_output=True, text=True, check=True).stdout.split()
    releases = sorted(
        tuple(map(int, found.groups())) for tag in tags if (found := re.fullmatch(r"v(\d+)\.(\d+)\.0", tag))
    )
    removed: dict[str, str] = {}
    known: set[str] = set()
    for major, minor in (release for release in releases if release >= (1, 6)):
        defined, reachable = names_in(clone, f"v{major}.{minor}.0")
        removed = {name: removed.get(name, f"{major}.{minor}") for name in known - reachable}
        known |= defined
    # Of a module that is gone, the names inside say nothing more.
    outermost = {name: removed[name] for name in sorted(removed) if name.rpartition(".")[0] not in removed}
    heading = '"""Lists names with the first torch_xla that lacks each. scripts/write_removed_names.py writes it."""'
    TARGET.write_text(f"{heading}\n\nREMOVED = {json.dumps(outermost, indent=4)[:-2]},\n}}\n")


if __name__ == "__main__":
    main(sys.argv[1])
