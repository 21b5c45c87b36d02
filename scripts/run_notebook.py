"""Runs a notebook from top to bottom in this interpreter's kernel, and prints what its cells show."""

from __future__ import annotations

import sys
import tempfile
from typing import Any

import nbformat
from nbclient import NotebookClient


def show(cell: Any, **_: Any) -> None:
    for output in cell.get("outputs", []):
        print(output.get("text") or output.get("data", {}).get("text/plain", ""), end="")
        print(end="" if "text" in output else "\n", flush=True)


def main(path: str) -> None:
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as directory:
        client = NotebookClient(notebook, resources={"metadata": {"path": directory}}, on_cell_executed=show)
        manager = client.km = client.create_kernel_manager()
        # A `python3` kernel that the user has registered may belong to another environment.
        manager.kernel_spec_manager.kernel_dirs = []
        client.execute()


if __name__ == "__main__":
    main(sys.argv[1])
