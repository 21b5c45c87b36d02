"""Turns a cell and its notebook into a job, before any process is involved."""

from __future__ import annotations

import ast
import difflib
import linecache
import os
import re
import sys
from dataclasses import dataclass, field
from typing import Any, cast

from tpu_magic.diagnosis.catalogue import Diagnosis
from tpu_magic.errors import BadUsage
from tpu_magic.host.memory import MemoryGauge
from tpu_magic.options import RunOptions
from tpu_magic.run.preload import worth_preloading
from tpu_magic.transfer.ambient import capture_ambient, notebook_seed
from tpu_magic.transfer.inputs import Shipment, pack_inputs
from tpu_magic.transfer.names import analyse
from tpu_magic.transfer.usage import Usage
from tpu_magic.wire.frames import Sources
from tpu_magic.wire.job import Job, Layout, Mode, Program, ResultRules

# Of the free RAM, what the inputs may take. The cores need the rest to start at all.
_SHARE_FOR_INPUTS = 0.9


@dataclass
class Notebook:
    """The caller's side of a run. A script has an empty one."""

    namespace: dict[str, Any] = field(default_factory=dict)
    # IPython's own names, which the cores have no use for.
    hidden: frozenset[str] = frozenset()
    # The text of each cell that has run, by its number.
    history: list[str] = field(default_factory=list)

    def label(self, text: str) -> str:
        numbers = [number for number, cell in enumerate(self.history) if cell.strip() == text.strip()]
        return f"Cell {numbers[-1]}" if numbers else "An earlier cell"


@dataclass
class Request:
    program: Program
    tree: ast.Module
    label: str
    options: RunOptions
    notebook: Notebook
    warnings: list[Diagnosis] = field(default_factory=list)


@dataclass
class Packing:
    shipment: Shipment
    sources: Sources
    usage: Usage
    inputs: frozenset[str]


def check_sendable(request: Request) -> None:
    for name in request.options.send:
        if name not in request.notebook.namespace:
            raise BadUsage(f"--send names `{name}`, which the notebook does not have. Run the cell that sets it.")


def doubtful_outputs(request: Request) -> list[str]:
    """Notices about names in --out that the code never mentions. It runs anyway: `globals()` may set them."""
    words = set(re.findall(r"\w+", request.program.source))
    unknown = {*(request.options.out or ()), *request.options.also_out} - words - request.notebook.namespace.keys()
    close = {name: difflib.get_close_matches(name, words, 1) for name in sorted(unknown)}
    return [
        f"--out names `{name}`, which the code does not set." + "".join(f" Did you mean `{word}`?" for word in guess)
        for name, guess in close.items()
    ]


def pack(request: Request, fd: int, layout: Layout) -> Packing:
    notebook, program = request.notebook, request.program
    reads = analyse(request.tree)
    needed = {**dict.fromkeys(request.options.send, frozenset[str]()), **(reads.needed if program.argv is None else {})}
    shipment = pack_inputs(
        fd,
        notebook.namespace,
        needed,
        hidden=notebook.hidden,
        cell=compile(request.tree, program.filename, "exec", dont_inherit=True),
        free_ram=int(MemoryGauge().read().available * _SHARE_FOR_INPUTS),
        readers=layout.cores,
    )
    sources = Sources({program.filename: (request.label, program.source)})
    for filename in {code.co_filename for code in shipment.codes()}:
        # A debugger writes cells to disk under these names.
        if not os.path.exists(filename) or "ipykernel" in filename or "ipython-input" in filename:
            text = "".join(linecache.getlines(filename))
            sources.cells.setdefault(filename, (notebook.label(text), text))
    usage = Usage(names=set(shipment.references))
    usage.add_tree(request.tree, shipment.values, reads.unused)
    usage.add_functions(shipment.codes(), shipment.values)
    return Packing(shipment, sources, usage, reads.inputs | frozenset(request.options.send))


def make_job(request: Request, packing: Packing, layout: Layout, results: str) -> Job:
    options, is_cell = request.options, request.program.argv is None
    # Code that sets variables may mean them for the imports that follow.
    sets_variables = any(name.startswith(("os.environ", "os.putenv")) for name in packing.usage.names)
    only_in_a_rescue = not (is_cell or options.out or options.also_out)
    names = options.out if is_cell or only_in_a_rescue else options.out or []
    targets = (node for node in ast.walk(request.tree) if is_cell and isinstance(node, ast.Name))
    deleted = {node.id for node in targets if isinstance(node.ctx, ast.Del)} & request.notebook.namespace.keys()
    deletable = frozenset(deleted - {*packing.shipment.values, *(names or ()), *options.also_out})
    return Job(
        program=request.program,
        mode=packing.usage.mode(os.environ) if options.mode == "auto" else cast(Mode, options.mode),
        layout=layout,
        environment={},
        directory=os.getcwd(),
        path=_import_path(request.program),
        sources=packing.sources,
        results=ResultRules(names, options.also_out, packing.inputs, results, only_in_a_rescue, deletable),
        preload=worth_preloading(packing.shipment.references if sets_variables else packing.usage.names),
        ambient=capture_ambient() if is_cell else b"",
        seed=options.seed,
        notebook_seed=notebook_seed() if is_cell else None,
    )


def _import_path(program: Program) -> list[str]:
    if program.argv is None:
        return list(sys.path)
    # As under `python script.py`: the script's folder, and not the working directory.
    rest = [entry for entry in sys.path if entry not in ("", os.getcwd())]
    return [os.path.dirname(os.path.realpath(program.filename)), *rest]
