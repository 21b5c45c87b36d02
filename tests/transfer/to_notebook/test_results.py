"""Whatever a cell made or changed is in the notebook, as after any cell."""

import pytest


def test_inputs_that_were_changed_or_assigned_come_back(kernel):
    kernel.run("""import pandas
oof, scores, models, table, frame = np.zeros(3), [], [], {"a": {}}, pandas.DataFrame({"x": [1, 2]})
class CFG: lr = 1
best, gone, untouched, same_scores, holder = 0, 0, np.ones(3), scores, {"scores": scores}""")
    cell = kernel.run("""%%tpu_train
oof[1] = untouched[0]
scores.append(.9)
model = tpu.replicate(nn.Linear(4, 1))
models.append(model)
table["a"]["b"] = 2
frame["y"] = frame.x * 2
CFG.lr, best = 5, max(best, 0.9)
del gone
""")
    state = "oof.tolist(), scores, len(models), table, list(frame), CFG.lr"
    assert kernel.value("best, 'gone' in globals()") == (0.9, False)
    assert "has left out" not in cell.summary and kernel.warnings() == {}
    assert kernel.value(state) == ([0, 1, 0], [0.9], 1, {"a": {"b": 2}}, ["x", "y"], 5)
    assert kernel.value("models[0] is model, same_scores is scores is holder['scores']") == (True, True)


def test_a_deletion_counts_only_if_it_was_reached(kernel):
    kernel.run("gone, stays = 1, 1")
    kernel.run("%%tpu_train\ngone = 2\ndel gone\nif time.time() < 0:\n    stays = 2\n    del stays")
    assert kernel.value("'gone' in globals(), stays") == (False, 1)


def test_the_cells_functions_and_imports_belong_to_the_notebook(kernel):
    (kernel.directory / "noisy.py").write_text("print('imported')\nVALUE = 7")
    cell = kernel.run("""%%tpu_train
import noisy, xml.dom.minidom
from math import floor as down
RATE, calls = 2, 0
def scaled(x):
    global calls
    calls += 1
    return down(x * RATE)
""")
    assert cell.stdout.count("imported") == 1
    kernel.run("RATE = 10")
    assert kernel.value("scaled(1.55), calls, xml.dom.minidom.Node.TEXT_NODE") == (15, 1, 3)
    kernel.run("%%tpu_train\nagain = scaled(1)")
    assert kernel.run("print(again, calls, noisy.VALUE)").stdout.endswith("10 2 7\n")
    kernel.run("del sys.modules['noisy']")


def test_with_out_a_class_keeps_the_globals_that_it_had(kernel):
    kernel.run("%%tpu_train --out model\nK = 3\nclass Net(nn.Module):\n    def forward(s): return K\nmodel = Net()")
    assert kernel.value("model(), 'K' in globals()") == (3, False)
    assert "--restore K" in kernel.attempt("K").traceback


@pytest.mark.parametrize(
    "made",
    [
        "tpu.loader(torch.ones(4), 1)",
        "DataLoader(range(4), sampler=torch.utils.data.DistributedSampler(range(4), 2, tpu.rank))",
        "(n for n in [1])",
    ],
)
def test_what_cannot_leave_the_cores_is_explained_only_when_it_is_asked_for(kernel, made):
    kernel.run("batches = 'from an earlier cell'")
    cell = kernel.run(f"%%tpu_train\nbatches = {made}")
    assert "batches" not in cell.summary and kernel.warnings() == {}
    for asking in ("len(batches)", "%%tpu_train\nlen(batches)"):
        assert "made `batches` on the cores, but it cannot" in kernel.attempt(asking).traceback


def test_a_loader_that_the_cell_wraps_for_the_device_stays_and_the_cell_runs_again(kernel):
    kernel.run("loader = first = DataLoader(torch.ones(4), 2)")
    for _ in range(2):
        kernel.run("%%tpu_train\nloader = pl.MpDeviceLoader(loader, tpu.device)\ncount = len(list(loader))")
    assert kernel.value("loader is first, count") == (True, 2)


def test_one_part_that_cannot_leave_costs_a_changed_input_nothing_else(kernel):
    kernel.run("""class Reader:
    def __init__(self): self.file, self.reads = None, 0
reader, report = Reader(), {}""")
    kernel.run("%%tpu_train\nreader.file, reader.reads = open('a', 'wb'), 1\nreport.update(a=1, lock=threading.Lock())")
    assert kernel.value("reader.file, reader.reads, report['a']") == (None, 1, 1)
    assert "has stayed on the cores" in kernel.attempt("report['lock'].acquire()").traceback


def test_a_changed_input_that_cannot_come_back_fails_the_run(kernel):
    kernel.run("""class Fussy(list):
    def __reduce__(self): return (Fussy, ()) if not self else (lambda: 1 / 0, ())
scores = Fussy()""")
    _, found = kernel.fail("%%tpu_train\nscores.append(1)\nother = 2")
    assert found.code == "results-left" and "scores" in found.message and kernel.value("other") == 2


def test_an_array_and_its_view_change_together(kernel):
    kernel.run("table = np.zeros((2, 3))\ncolumn, row = table[:, 0], table[1]")
    kernel.run("%%tpu_train\ncolumn += 1\nrow += 2\ntotal = float(table.sum())")
    assert kernel.value("table.tolist(), total") == ([[1, 0, 0], [3, 2, 2]], 8)


def test_what_spawned_functions_collect_adds_up_and_their_settings_do_not(kernel):
    kernel.run("scores, FLAGS = [], {'lr': 1}")
    kernel.run("""%%tpu_train
def work(index):
    FLAGS["lr"] *= 8
    scores.append(FLAGS["lr"])
for fold in range(2):
    xmp.spawn(work)
count = len(scores)
""")
    assert kernel.value("scores, count") == ([8, 8], 2)


def test_a_figure_comes_back_and_is_shown_once(kernel):
    cell = kernel.run("%%tpu_train\nimport matplotlib.pyplot as plt\nfigure, axes = plt.subplots()")
    assert sum("image/png" in shown for shown in cell.displays) == 1 and kernel.value("axes.figure is figure")


def test_throwaway_names_stay_on_the_cores(kernel):
    assert "The notebook now has kept." in kernel.run("%%tpu_train\n_, __, ___, kept = range(4)").summary


def test_out_adds_up_and_a_typo_loses_nothing(kernel):
    kernel.run("seen = []")
    kernel.run("%%tpu_train --out a --out b\na, b, c = 1, 2, 3")
    assert kernel.value("a, b, 'c' in globals()") == (1, 2, False)
    kernel.run("%%tpu_train --out +seen\nseen.append(1)\nd = 4")
    assert kernel.value("seen, d") == ([1], 4) and kernel.warnings() == {}
    cell = kernel.run("%%tpu_train --out modle\nmodel = tpu.replicate(nn.Linear(4, 1))")
    assert "Did you mean `model`?" in cell.summary and "has left out model" in cell.summary
    assert "has no result `nope`" in kernel.attempt("%tpu_runs --restore nope").stderr
    kernel.run("%tpu_runs --restore model")
    assert kernel.value("type(model).__name__, model.weight.device.type") == ("Linear", "cpu")


def test_what_does_not_fit_in_ram_is_read_from_disk_also_by_another_kernel(kernel, new_kernel):
    kernel.set_limits(results=100_000)
    cell = kernel.run("%%tpu_train\nmodel = tpu.replicate(nn.Linear(400, 400))\nsmall = float(model.weight[3, 3])")
    assert "read from disk" in cell.summary and kernel.warnings() == {}
    assert kernel.value("model.weight[3, 3].item() == small")
    other, run = new_kernel(), kernel.value("__import__('tpu_magic').last_run().id")
    other.run(f"%tpu_runs {run} --restore")
    assert other.value("model.weight[3, 3].item() == small")


def test_a_disk_that_takes_nothing_is_named_and_loses_nothing(kernel):
    cell = kernel.run("""%%tpu_train
model, write = tpu.replicate(nn.Linear(4, 1)), os.pwrite
full = os.open("/dev/full", os.O_WRONLY)
os.pwrite = lambda fd, *rest: write(full if "/results/" in os.readlink(f"/proc/self/fd/{fd}") else fd, *rest)
""")
    message = kernel.warnings()["results-left"].message
    assert "No space left on device" in message and str(kernel.directory) in message
    assert "The notebook now has model" in cell.summary and kernel.value("list(model.weight.shape)") == [1, 4]


@pytest.mark.parametrize("fault", ["raise ValueError('no')", "signal.raise_signal(signal.SIGINT)"])
def test_results_are_applied_all_or_not_at_all(kernel, fault):
    kernel.run(f"""kernel_pid = os.getpid()
class Fussy(nn.Linear):
    def __setstate__(self, state):
        if os.getpid() == kernel_pid and self is globals().get("second"):
            {fault}
        super().__setstate__(state)
first, second = nn.Linear(4, 1), Fussy(4, 1)
before = [net.weight.detach().clone() for net in (first, second)]""")
    cell = kernel.attempt("%%tpu_train\ntrain(first.to(tpu.device))\ntrain(second.to(tpu.device))\nscore = 1")
    changed = kernel.value("[not torch.equal(a, b.weight) for a, b in zip(before, (first, second))]")
    assert {*changed, kernel.value("'score' in globals()")} == {"SIGINT" in fault}, cell.text
    assert "SIGINT" in fault or "ValueError: no" in cell.traceback and kernel.diagnosis().code == "results-left"


def test_rare_dtypes_go_in_and_out(kernel):
    kernel.run("given = [torch.ones(2).to(kind) for kind in (torch.uint16, torch.float8_e4m3fn)]")
    kernel.run("%%tpu_train\nmade = [tensor.clone() for tensor in given]")
    assert kernel.value("[(str(t.dtype), t.float().tolist()) for t in made]") == [
        ("torch.uint16", [1, 1]),
        ("torch.float8_e4m3fn", [1, 1]),
    ]


def test_a_deleted_input_is_not_kept_alive_for_a_restore(kernel):
    kernel.run("import weakref\nrows = [torch.ones(1)]\nwatched = weakref.ref(rows[0])")
    kernel.run("%%tpu_train\nrows.append(1)")
    kernel.run("del rows")
    assert kernel.value("watched() is None")


def test_a_managers_lock_works_on_the_cores(kernel):
    kernel.run("manager = __import__('multiprocessing').Manager()\nlock = manager.Lock()")
    try:
        cell = kernel.run("""%%tpu_train
def report(index, lock):
    with lock:
        print("core", index, "has the lock")
xmp.spawn(report, args=(lock,), start_method="fork")
""")
    finally:
        kernel.run("manager.shutdown()")
    assert cell.stdout.count("has the lock") == 2


def test_a_spawn_of_one_core_says_so(kernel):
    cell = kernel.run("%%tpu_train\nxmp.spawn(lambda index: None, nprocs=1)")
    assert "succeeded on 1 virtual core " in cell.summary and "left 1 idle" in cell.summary


def test_the_notebooks_seed_reaches_the_device_and_the_shuffle(kernel):
    drawn = []
    for seed in (1, 2, 1):
        kernel.run(f"data = torch.arange(16)\ntorch.manual_seed({seed})")
        kernel.run("""%%tpu_train
drawn = torch.rand(2), torch.rand(2, device=tpu.device), next(iter(tpu.loader(data, batch_size=8, shuffle=True)))
""")
        drawn.append(kernel.value("[tensor.tolist() for tensor in drawn]"))
    assert drawn[0] == drawn[2] and all(a != b for a, b in zip(drawn[0], drawn[1], strict=True))


def test_many_metrics(kernel):
    kernel.run("%%tpu_train\ntpu.log(**{f'm{n}': n for n in range(100)})\ntpu.log(val_acc=0.5)")
    assert kernel.last("len(run.metrics), run.metrics['val_acc'][-1][1]") == (101, 0.5)


def test_a_second_run_leaves_the_first_alone(kernel):
    kernel.run("""cell = "open('started', 'w')\\nwhile not os.path.exists('go'): time.sleep(0.01)\\nfirst = 1"
thread = threading.Thread(target=get_ipython().run_cell_magic, args=("tpu_train", "", cell))
thread.start()""")
    kernel.until((kernel.directory / "started").exists)
    for code in ("%%tpu_train\nsecond = 1", "%tpu_setup --device cpu"):
        assert "(run-in-progress)" in kernel.attempt(code).traceback
    kernel.run("during = last_run().status\nopen('go', 'w').close()\nthread.join()")
    assert kernel.value("during, last_run().status, first") == ("running", "succeeded", 1)
