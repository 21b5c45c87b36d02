import pickle
import re
import sys

import pytest
from harness import HAS_TORCH_TPU, ROOT
from required_patches import assert_all_required_patches_apply

from tpu_magic import patching
from tpu_magic.patching import OPTIONAL, Feature, wrap

# As after a release that has renamed it: the library's own calls still work.
RENAME = """
import wrapt
def rename(module):
    owner, name, method = wrapt.resolve_path(module, {attribute!r})
    delattr(owner, name)
    owner.__getattr__ = lambda self, wanted: method.__get__(self) if wanted == name else self.__getattribute__(wanted)
wrapt.register_post_import_hook(rename, {module!r})
"""
HUGGING_FACE = """%%tpu_train {flags}
from transformers import Trainer, TrainingArguments
class Net(nn.Linear):
    def forward(self, x, labels): return dict(loss=super().forward(x).sum())
arguments = TrainingArguments("out", max_steps=2, save_steps=1, per_device_train_batch_size=1, report_to="none")
Trainer(Net(1, 1), arguments, train_dataset=[dict(x=[1.0], labels=0)] * 4).train()
"""
LIGHTNING = """%%tpu_train {flags}
import lightning as L
class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.count = nn.Parameter(torch.zeros(()))
    def training_step(self, batch): return -self.count
    def configure_optimizers(self): return torch.optim.SGD(self.parameters(), 1.0)
L.Trainer(accelerator="tpu", max_steps=2, logger=False).fit(Net(), DataLoader(range(4)))
"""
OWN_LOOP = """%%tpu_train --name own
model = tpu.replicate(nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for epoch in tpu.epochs(2, model=model):
    model(torch.ones(1, device=tpu.device)).backward()
    tpu.step(optimizer)
"""
on_xla = pytest.mark.skipif(HAS_TORCH_TPU, reason="needs torch_xla")


@pytest.fixture
def library(tmp_path, monkeypatch, request):
    name = f"library_for_{request.node.name}"
    (tmp_path / name).mkdir()
    (tmp_path / name / "__init__.py").touch()
    (tmp_path / name / "boxes.py").write_text("class Box:\n    size = lambda self, n: n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(patching, "patches", {})
    return name


def test_a_patch_waits_for_its_module_pickles_by_name_and_is_undone(library):
    undo = wrap(f"{library}.boxes:Box.size", lambda size, box, n: size(box, n) + 1, OPTIONAL)
    wrap(f"{library}.boxes:Box.size", print, OPTIONAL)()
    assert library not in sys.modules
    Box = __import__(f"{library}.boxes").boxes.Box
    assert Box().size(1) == 2 and pickle.loads(pickle.dumps(Box.size)) is Box.size
    undo()
    assert Box().size(1) == 1


def test_a_patch_is_missing_once_its_library_shows_that_the_attribute_or_the_module_is_gone(library):
    def missing():
        return [patch.attribute for patch in patching.patches.values() if patch.is_missing]

    for target in ("boxes:Box.size", "boxes:Box.renamed", "moved:Box.elsewhere"):
        wrap(f"{library}.{target}", print, Feature.TRAINING)
    assert missing() == []
    __import__(library)
    assert missing() == ["Box.elsewhere"]
    assert not hasattr(__import__(f"{library}.boxes").boxes.Box, "renamed")
    assert missing() == ["Box.renamed", "Box.elsewhere"]


def test_every_required_patch_applies(either):
    assert_all_required_patches_apply(either)


@on_xla
def test_the_docs_list_every_patch(kernel):
    listing = "[(p.attribute, p.has_applied) for p in sys.modules['tpu_magic.patching'].patches.values()]"
    kernel.run(f"%%tpu_train --mode cores --cores 1x2\nnames = {listing}")
    kernel.run(f"%%tpu_train --mode single\nin_single = {listing}")
    listed = re.findall(r"`([\w.*]+)`", (ROOT / "docs/internals/patches.md").read_text())
    pattern = re.compile("|".join(re.escape(name).replace(r"\*", ".*") for name in listed))
    patches = kernel.value("names + in_single")
    assert sum(has_applied is True for _, has_applied in patches) > 50
    assert [name for name, _ in patches if not pattern.fullmatch(name.removeprefix("_XLAC."))] == []


def with_renamed(kernel, *targets):
    """The launcher is replaced, and the new one's libraries lack these."""
    (folder := kernel.directory / "site").mkdir(exist_ok=True)
    hooks = (RENAME.format(module=target.split(":")[0], attribute=target.split(":")[1]) for target in targets)
    (folder / "sitecustomize.py").write_text("".join(hooks))
    kernel.run(f"%env PYTHONPATH={folder}:{ROOT}/tests")


def steps(kernel):
    return kernel.last("max(core.steps for core in run.cores)")


@on_xla
def test_a_missing_patch_stops_only_the_run_that_depends_on_it(kernel):
    with_renamed(kernel, "tqdm.std:tqdm.moveto", "accelerate.accelerator:Accelerator.prepare_model")
    kernel.run("import accelerate")
    cell, found = kernel.fail("%%tpu_train\naccelerate.Accelerator()\nopen('went-on', 'w')")
    assert found.code == "untested-version" and "Error (untested-version)" in cell.traceback
    assert "Accelerator.prepare_model" in found.message and "%pip install accelerate==" in found.fix
    assert not (kernel.directory / "went-on").exists()
    kernel.run(OWN_LOOP)
    warning = kernel.warnings()["untested-version"].message
    assert steps(kernel) == 2 and "tqdm.moveto" in warning and "accelerate" not in warning


@on_xla
@pytest.mark.heavy
def test_a_trainer_that_could_not_resume_is_refused_a_name_and_retries(kernel):
    with_renamed(
        kernel,
        "transformers.trainer:Trainer._save_checkpoint",
        "lightning.pytorch.trainer.trainer:Trainer._fit_impl",
    )
    for cell, name in ((HUGGING_FACE, "_save_checkpoint"), (LIGHTNING, "_fit_impl")):
        for flags in ("--name a", "--retries 1"):
            _, found = kernel.fail(cell.format(flags=flags))
            assert (found.code, steps(kernel), kernel.last("run.attempts")) == ("untested-version", 0, 1)
            assert name in found.message and "only without `--name`" in found.fix
        kernel.run(cell.format(flags=""))
        assert steps(kernel) == 2 and name in kernel.warnings()["untested-version"].message
    kernel.run(OWN_LOOP)
    assert kernel.warnings() == {}


@on_xla
@pytest.mark.heavy
def test_lightning_is_refused_where_it_would_return_untrained_weights(kernel):
    launchers = ("multiprocessing:_MultiProcessingLauncher", "xla:_XLALauncher")
    with_renamed(
        kernel, *(f"lightning.pytorch.strategies.launchers.{own}._collect_rank_zero_results" for own in launchers)
    )
    assert kernel.fail(LIGHTNING.format(flags="--cores 1x2"))[1].code == "untested-version"
    kernel.run(LIGHTNING.format(flags="--cores 2"))
    assert steps(kernel) == 2


@pytest.mark.heavy
@on_xla
def test_an_unknown_torch_xla_gets_no_handler_in_its_native_memory(kernel):
    (info := kernel.directory / "site/torch_xla-2.10.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: torch_xla\nVersion: 2.10.0\n")
    with_renamed(kernel)
    kernel.run(f"sys.path.insert(0, {str(info.parent)!r})")
    cell = kernel.run("%%tpu_train\ntotal = xm.all_reduce('sum', torch.ones(1).to(tpu.device)).item()")
    kernel.run("del sys.path[0]")
    assert kernel.value("total") == 2 and "Collectives were computed at once" in cell.summary
