"""Reads notebooks as all the editors save them."""

import json
from pathlib import Path
from typing import Any

import nbformat

from tpu_magic.errors import BadUsage
from tpu_magic.machine.files import replacing
from tpu_magic.units import MIB, size

SIZE_LIMIT = 256 * MIB


def read_notebook(path: Path) -> dict[str, Any]:
    """Returns the notebook in format 4, and otherwise as it stands: nbformat's own reader would add and drop fields."""
    try:
        with open(path, "rb") as file:
            too_large = path.stat().st_size > SIZE_LIMIT
            data = b"" if too_large else file.read(SIZE_LIMIT + 1)
    except OSError as error:
        raise BadUsage(f"cannot read {path}: {error.strerror}.") from None
    if too_large or len(data) > SIZE_LIMIT:
        raise BadUsage(f"{path} is over the limit of {size(SIZE_LIMIT)}. Clear its outputs and try again.")
    notebook = _parse(path, data)
    version = notebook.get("nbformat") if isinstance(notebook, dict) else None
    if version not in (3, 4):
        found = f"has nbformat {version!r}" if version else "is JSON, but not a notebook"
        raise BadUsage(f"{path} {found}. Give an .ipynb file in format 3 or 4.")
    try:
        if version == 3:
            notebook = json.loads(nbformat.writes(nbformat.convert(nbformat.v3.to_notebook_json(notebook), 4)))
        for cell in notebook["cells"]:
            source_of(cell)
            # Skipping it would report a notebook as clean that was not read.
            if cell["cell_type"] not in ("code", "markdown", "raw"):
                raise ValueError(f"unknown cell type {cell['cell_type']!r}")
    except Exception as error:  # nbformat's upgrade of a damaged file raises anything
        raise BadUsage(f"the cells of {path} are damaged ({type(error).__name__}: {error}). Save it again.") from None
    return dict(notebook)


def _parse(path: Path, data: bytes) -> Any:
    if not data.strip():
        raise BadUsage(f"{path} is empty. Download or save the notebook again.")
    try:
        return json.loads(data)  # tells UTF-8, -16 and -32 apart, with or without a BOM
    except UnicodeDecodeError as error:
        raise BadUsage(f"{path} is not UTF-8 text (at byte {error.start}). Give an .ipynb file.") from None
    except (ValueError, RecursionError) as error:
        hint = "It has merge conflicts." if b"\n<<<<<<< " in data else "Give a whole .ipynb file."
        raise BadUsage(f"{path} is not a notebook: its JSON is broken ({error}). {hint}") from None


def source_of(cell: dict[str, Any]) -> str:
    return "".join(cell.get("source") or "")


def write_text(path: Path, text: str) -> None:
    try:
        with replacing(path, 0o666) as file:
            # A lone surrogate becomes the JSON escape that it came from.
            file.write(f"{text}\n".encode(errors="backslashreplace"))
    except OSError as error:
        raise BadUsage(f"cannot write {path}: {error.strerror}.") from None
