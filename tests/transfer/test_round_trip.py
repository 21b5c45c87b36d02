"""The way of variables to a core and back, in one process: pack, load, change, write and apply."""

import ast
import builtins
import itertools

import pytest
from generated_cells import NAMES, PRELUDE, written_and_run
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tpu_magic.ipc.channels import memory_file
from tpu_magic.protocol.job import ResultRules
from tpu_magic.record.results import Results
from tpu_magic.source.names import analyse
from tpu_magic.transfer.pickle_file import PickleFile
from tpu_magic.transfer.to_cores.pack import load_inputs, pack_inputs
from tpu_magic.transfer.to_notebook.manifest import Manifest, Sink
from tpu_magic.transfer.to_notebook.result_pickler import Context
from tpu_magic.transfer.to_notebook.selection import Selection
from tpu_magic.transfer.to_notebook.write import ResultWriter


def new_namespace(source=""):
    exec(source, namespace := {"__name__": "__main__", "__builtins__": builtins})
    return namespace


@pytest.fixture(scope="module")
def run_cell(tmp_path_factory):
    """Runs a cell on a copy of the notebook's variables, and applies its results."""
    folder, numbers = tmp_path_factory.mktemp("results"), itertools.count()

    def run(notebook, source):
        code, manifest, on_the_core = compile(source, "<cell>", "exec"), Manifest(), new_namespace()
        manifest.file, needed = f"values-{next(numbers)}", analyse(ast.parse(source)).needed
        with open(memory_file("inputs"), "rb") as inputs, open(folder / manifest.file, "w+b") as values:
            sent = pack_inputs(
                inputs.fileno(), notebook, needed, hidden=(), cell=code, free_ram=2**30, readers=1, given={}
            )
            received = load_inputs(PickleFile(inputs.fileno()), on_the_core)
            deleted = {
                node.id
                for node in ast.walk(ast.parse(source))
                if isinstance(getattr(node, "ctx", 0), ast.Del) and isinstance(node, ast.Name)
            }
            rules = ResultRules(deletable=frozenset(deleted & notebook.keys() - sent.values.keys()))
            selection = Selection(on_the_core, received, rules)
            exec(code, on_the_core)
            context = Context(on_the_core, selection.baseline, selection.baseline.changes())
            selection.write(ResultWriter(context, [Sink(values.fileno(), "disk")], manifest), {}, lambda: None)
        results = Results(folder, manifest)
        results.originals.update(sent.nodes())
        return results.apply_wanted(notebook, 2**30), manifest

    return run


def test_a_changed_input_is_changed_in_place_and_an_untouched_one_is_left_alone(run_cell):
    notebook = new_namespace("import numpy as np\noof, table = np.zeros(3), np.ones(10**5)\nholder = [oof, table]")
    oof, table = notebook["holder"]
    _, manifest = run_cell(notebook, "oof[1] = table.sum()")
    assert notebook["oof"] is oof is notebook["holder"][0] and oof.tolist() == [0, 10**5, 0]
    assert notebook["table"] is table and [entry.names for entry in manifest.entries] == [["oof"]]


def test_what_cannot_be_pickled_costs_no_other_result(run_cell):
    _, manifest = run_cell(notebook := new_namespace("import threading"), "lock, count = threading.Lock(), 3")
    assert notebook["count"] == 3 and "lock" not in notebook and list(manifest.lost) == ["lock"]


def test_generated_cells_leave_no_difference_from_plain_python(run_cell):
    @settings(max_examples=150, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def check(data):
        plain = new_namespace(PRELUDE)
        first, cell = (written_and_run(data.draw, plain, count).replace("tpu.device", "'cpu'") for count in (8, 4))
        run_cell(notebook := new_namespace(f"{PRELUDE}\n{first}"), cell)
        assert plain["state_of"](notebook, NAMES) == plain["state_of"](plain, NAMES), f"{first}\n---\n{cell}"

    check()
