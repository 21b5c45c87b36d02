"""Every name that the manual of release 0.1.0 has added, used as it says there. Names are only ever added here."""

import inspect

import pytest
from command_line import tpu_magic as command_line

import tpu_magic
from tpu_magic.diagnosis.catalogue import CATALOGUE

CODES = """
    backend-mismatch xla-limitation vmem-oom device-error run-in-progress cores-lost host-lost no-sync
    breakpoint-skipped nan-loss results-left resume-overrides
""".split()
FLAGS = {
    "%tpu_setup": "--backend --ray --hosts",
    "%%tpu_train": "--seed-per-core --start-over --resume-from --keep --new-cores --pdb --log-to",
    "%tpu_run": "--seed-per-core --start-over --resume-from --new-cores --pdb --log-to",
    "%tpu_runs": "--all --restore --with-output",
}
LOOP = """
model = tpu.replicate(nn.Linear(1, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
loader = tpu.loader(torch.ones(8, 1), batch_size=2, sampler=range(8), steps=2)
settings = dict(key="a", maximize="score", minimize=None, stop_after=5, trainable_only=True)
for epoch in tpu.epochs(2, **settings, model=model, optimizer=optimizer):
    for x in loader:
        model(x).sum().backward()
        tpu.step(optimizer=optimizer, clip=1.0)
    tpu.log(score=epoch)
outputs = tpu.predict(function=model, dataset=torch.ones(3, 1), batch_size=2, num_workers=0)
history.append(epoch)
"""


def test_the_codes_and_the_python_names():
    assert CATALOGUE.keys() >= set(CODES) and {"call", "runs"} <= set(tpu_magic.__all__)
    assert callable(tpu_magic.map) and not inspect.signature(tpu_magic.runs).parameters


@pytest.mark.parametrize("magic", FLAGS)
def test_each_magic_has_its_flags(kernel, magic):
    page = kernel.run(f"{magic}?").reply["payload"][0]["data"]["text/plain"]
    assert [flag for flag in FLAGS[magic].split() if flag not in page] == []


def test_the_new_flags_of_setup(kernel):
    assert "Dry run" in kernel.run("%tpu_setup --backend xla --device cpu --cores all --dry-run").summary
    assert "Add `--ray ADDRESS`" in kernel.attempt("%tpu_setup --hosts 2").text


def test_the_loop_and_the_flags_of_checkpoints_results_and_kept_cores(keeper):
    keeper.run("history = []\n%env TPU_MAGIC_COLLECTIVES=eager")
    keeper.run(f"%%tpu_train --name a --start-over --seed-per-core --out +history --cores all --pdb{LOOP}")
    assert keeper.value("history, tuple(outputs.shape)") == ([1], (3, 1))
    assert keeper.last("(run.name, run.cores[0].steps, tuple(run.results['outputs'].shape))") == ("a", 4, (3, 1))
    first = keeper.last("run.id")
    longer = LOOP.replace("epochs(2", "epochs(3")
    keeper.run(f"%%tpu_train --name b --resume-from .tpu_magic/checkpoints/a --keep --new-cores{longer}")
    assert keeper.last("run.cores[0].steps") == 2
    keeper.run(f"del outputs\n%tpu_runs {first} --restore outputs")
    assert keeper.value("len(outputs), [run.name for run in __import__('tpu_magic').runs()]") == (3, ["b", "a"])
    assert all(first in keeper.run(f"%tpu_runs {which}").summary for which in ("--all", "a", "a b"))
    keeper.run("%tpu_runs a --export report.ipynb --with-output")
    assert first in (keeper.directory / "report.ipynb").read_text()
    assert first in command_line("runs", "--all", cwd=keeper.directory).stdout


def test_call_and_map(kernel):
    kernel.run("""
import tpu_magic
called = tpu_magic.call(lambda a, b: a + b + tpu_magic.tpu.world_size, 1, 2, retries=1, time_limit="8h")
try:
    tpu_magic.map(lambda item: 1 / item, [2, 0], name="items")
except tpu_magic.RunError as error:
    mapped = error.results
""")
    assert kernel.value("called, mapped[0], type(mapped[1]).__name__") == (5, 0.5, "ZeroDivisionError")
