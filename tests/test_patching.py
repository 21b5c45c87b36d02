import pickle
import re
import sys

from harness import ROOT

from tpu_magic.patching import wrap


def test_a_patch_waits_for_its_module_pickles_by_name_and_is_undone(tmp_path, monkeypatch):
    (tmp_path / "library_to_patch.py").write_text("class Box:\n    size = lambda self, n: n")
    monkeypatch.syspath_prepend(tmp_path)
    undo = wrap("library_to_patch:Box.size", lambda size, box, n: size(box, n) + 1)
    wrap("library_to_patch:Box.gone", print)
    assert "library_to_patch" not in sys.modules
    from library_to_patch import Box

    assert Box().size(1) == 2 and pickle.loads(pickle.dumps(Box.size)) is Box.size and not hasattr(Box, "gone")
    undo()
    assert Box().size(1) == 1


def test_the_docs_list_every_patch(kernel):
    kernel.run("%%tpu_train --cores 1x2\ntargets = list(__import__('tpu_magic.patching').patching.targets)")
    listed = re.findall(r"`([\w.*]+)`", (ROOT / "docs/patches.md").read_text())
    pattern = re.compile("|".join(re.escape(name).replace(r"\*", ".*") for name in listed))
    names = [target.partition(":")[2].removeprefix("_XLAC.") for target in kernel.value("targets")]
    assert len(names) > 50 and [name for name in names if not pattern.fullmatch(name)] == []
