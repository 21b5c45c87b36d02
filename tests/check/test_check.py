import json
from pathlib import Path

import nbformat
import pytest

from tpu_magic.check.files import SIZE_LIMIT
from tpu_magic.cli import main

XM = "import os, torch_xla, torch_xla.core.xla_model as m, torch_xla.distributed.xla_multiprocessing as p"


def save(path, *sources):
    cells = [
        nbformat.v4.new_markdown_cell("env-setup.py and m.get_ordinal()"),
        *map(nbformat.v4.new_code_cell, sources),
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return path


@pytest.fixture
def check(capsys):
    def run(path, *flags):
        status = main(["check", str(path), "--json", *map(str, flags)])
        findings = json.loads(capsys.readouterr().out)["findings"]
        assert status == bool(findings) and all(finding["message"] and finding["fix"] for finding in findings)
        return [(finding["code"], finding["cell"], finding["line"]) for finding in findings]

    return run


@pytest.mark.parametrize(
    ("source", "code", "line"),
    [
        ("x = 1\n!curl https://example.org/env-setup.py \\\n  -o a.py", "stale-install-recipe", 2),
        (
            "%%bash\necho hi\npip install https://example.org/torch_xla-1.9-cp37-cp37m-linux.whl",
            "stale-install-recipe",
            3,
        ),
        ("os.system('python pytorch-xla-env-setup.py')", "stale-install-recipe", 1),
        ("%pip install -q torch==2.8.0 'torch_xla[tpu]==2.9.0'", "version-mismatch", 1),
        ("if True:\n    os.environ['XRT_TPU_CONFIG'] = 'x'", "legacy-xrt", 2),
        ("%env XRT_TPU_CONFIG=x", "legacy-xrt", 1),
        ("%%time\nfiles = !ls\ndef f():\n    return 'é', m.xrt_world_size()", "removed-api", 4),
        ("print 'old'\ndef f():\n    m.get_ordinal()", "removed-api", 3),
        ("N = 8\np.spawn(f,\n    nprocs=N)", "nprocs-unsupported", 3),
        ("def device():\n    return m.xla_device()\nd = device()\np.spawn(f)", "runtime-initialized", 3),
        ("def f():\n    if m.is_master_ordinal():\n        m.mesh_reduce('a', 1, sum)", "collective-mismatch", 3),
        (
            "def g():\n    m.rendezvous('a')\ndef f(i):\n    if i == 0:\n        g()\np.spawn(f)",
            "collective-mismatch",
            5,
        ),
    ],
)
def test_each_fault_by_cell_and_line(tmp_path, check, source, code, line):
    assert check(save(tmp_path / "a.ipynb", XM, source)) == [(code, 3, line)]


@pytest.mark.parametrize(
    "source",
    [
        "# !curl env-setup.py\ntext = '''\n!curl env-setup.py\nm.get_ordinal()'''\n!ls # env-setup.py",
        "x = (5\n     % 3)\nother.get_ordinal()\npool.spawn(f, nprocs=8)\nm.get_ordinal?",
        "%pip install torch==2.8.0 torch_xla==2.8.1 torchvision==0.23.0",
        "def f(i):\n    d = m.xla_device()\n    if i == 0:\n        m.save(1, 'a')\np.spawn(f, nprocs=1)",
        "def f():\n    if rank != 0:\n        m.rendezvous('a')\n    if rank == 0:\n        m.rendezvous('a')",
        "device = m.xla_device()",
        "%%markdown\nm.get_ordinal()",
    ],
)
def test_what_is_no_finding(tmp_path, check, source):
    assert check(save(tmp_path / "a.ipynb", XM, source)) == []


def test_all_ways_of_saving_read_alike(tmp_path, check):
    path = save(tmp_path / "a.ipynb", XM, "def f():\n    m.get_ordinal()")
    notebook, text = nbformat.read(path, 4), path.read_text()
    colab = json.loads(text)
    for cell in colab["cells"]:
        cell.update(source="".join(cell["source"]).replace("\n", "\r\n"), metadata={"id": cell.pop("id")}, odd=1)
    forms = [nbformat.writes(notebook, 3).encode(), json.dumps(colab).encode(), text.encode("utf-16")]
    for form in [*forms, text.replace("\n", "\r\n").encode("utf-8-sig")]:
        path.write_bytes(form)
        assert check(path, "--fix", tmp_path / "b.ipynb") == [("removed-api", 3, 2)]
        assert check(tmp_path / "b.ipynb") == [] and path.read_bytes() == form


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (b"", "is empty"),
        (b"import torch", "JSON is broken"),
        (b"[1]", "not a notebook"),
        (b'{"nbformat": 9}', "nbformat 9"),
        (b'{"nbformat": 4, "cells": [3]}', "damaged"),
        (b'{"nbformat": 4, "cells": [{"cell_type": "Code"}]}', "unknown cell type 'Code'"),
        (b"\x89PNG\xff\xfe\xfd", "not UTF-8"),
        (None, "over the limit of 256 MiB"),
    ],
)
def test_anything_else_is_refused_with_its_cause(tmp_path, capsys, content, said):
    with open(tmp_path / "a.ipynb", "wb") as file:
        file.truncate(SIZE_LIMIT + 1) if content is None else file.write(content)
    assert main(["check", str(tmp_path / "a.ipynb")]) == 2 and said in capsys.readouterr().err


def test_fix_keeps_the_rest_and_lists_what_needs_a_person(tmp_path, capsys):
    install = "!pip install -q cloud-tpu-client==0.10 'timm>=0.9' torch==1.9"
    path = save(tmp_path / "a.ipynb", install, XM, "d = m.xla_device()", "p.spawn(f, nprocs=8)  # go")
    assert main(["check", str(path), "--fix", str(path)]) == 2
    main(["check", str(path), "--fix", str(tmp_path / "b.ipynb")])
    before, after = (nbformat.read(tmp_path / name, 4) for name in ("a.ipynb", "b.ipynb"))
    nbformat.validate(after)
    assert [after.cells[index] for index in (0, 3, 4)] == [before.cells[index] for index in (0, 2, 3)]
    assert [after.cells[index].source for index in (1, 2, 5)] == [
        "%load_ext tpu_magic\n%tpu_setup",
        f"# {install}\n%pip install -q 'timm>=0.9'",
        "%%tpu_train\np.spawn(f, nprocs=None)  # go",
    ]
    assert "need a person:\nCell 5, line 1 (runtime-initialized)" in capsys.readouterr().out


@pytest.mark.parametrize(
    "path", sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb")), ids=lambda p: p.stem
)
def test_our_own_notebooks_are_clean(check, path):
    assert check(path) == []
