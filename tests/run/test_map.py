"""`tpu_magic.map`."""

import re

import pytest
from harness import is_alive, until


@pytest.fixture(autouse=True)
def imported(kernel):
    kernel.run("import tpu_magic\nfrom tpu_magic import tpu")


def test_a_free_core_takes_the_next_item_and_each_is_a_world_of_one(kernel):
    cell = kernel.start("""
shared = nn.Linear(1, 1)
def work(item):
    optimizer = torch.optim.SGD(tpu.replicate(shared).parameters(), item)
    shared.bias.sum().backward()
    tpu.step(optimizer), tpu.log(score=item * 10), print("at", item), open(f"done-{item}", "w")
    while item == 0 and not os.path.exists("go"): time.sleep(0.05)
    return shared, xr.world_size(), tpu.gather(item)
values = tpu_magic.map(work, range(4))
""")
    kernel.until(lambda: "1 running, 3 succeeded" in kernel.dashboard, during=cell)
    assert "score 30" in kernel.dashboard and "Stop" in kernel.buttons
    (kernel.directory / "go").touch()
    assert "[item 3] at 3\n" in kernel.succeed(cell).stdout and "4 succeeded" in cell.summary
    seen = kernel.value("[(round(shared.bias.item() - model.bias.item(), 4), *rest) for model, *rest in values]")
    assert seen == [(item, 1, [item]) for item in range(4)] and "Warning" not in cell.summary
    assert kernel.value("tpu_magic.map(work, []), len(tpu_magic.runs())") == ([], 4)


def test_it_survives_items_that_raise_crash_or_hang(kernel):
    kernel.set_limits(idle=2)
    cell = kernel.run("""
def work(item):
    model = tpu.replicate(nn.Linear(1, 1))
    if item == "raise": raise KeyError("<b>")
    if item == "crash": os.kill(os.getpid(), signal.SIGSEGV)
    if item == "launcher": os.kill(os.getppid(), signal.SIGKILL); time.sleep(999)
    if item == "hang": time.sleep(999)
    return item
try:
    tpu_magic.map(work, ["a", "raise", "crash", "hang", "b", "launcher"])
except tpu_magic.RunError as caught:
    error = caught
""")
    outcomes = kernel.value(
        "[r.diagnosis.code if isinstance(r, tpu_magic.RunError) else repr(r) for r in error.results]"
    )
    assert outcomes == ["'a'", "KeyError('<b>')", "core-crashed", "stall", "'b'", "core-crashed"]
    assert "4 of 6 items failed" in kernel.value("str(error)") and "&lt;b&gt;" in cell.html
    assert "line 6:  if item" in cell.summary and "Item 3: Rescued from the cell, at step 0: model" in cell.summary
    assert kernel.value("tpu_magic.last_run() is not None") and kernel.run("%%tpu_train\npass")


def test_one_line_gets_all_values_of_a_map_that_failed_and_it_counts_once(kernel, new_kernel):
    kernel.fail("%%tpu_train\nmodel = nn.Linear(1, 1)\n1 / 0")
    failed = kernel.last("run.id")
    cell = kernel.attempt("out = tpu_magic.map(lambda item: 22 // (22 - item), range(23))")
    line = re.search("`(%tpu_runs \\S+ --restore)`", cell.traceback)[1]
    for notebook, error in [(kernel, "ZeroDivisionError"), (new_kernel(), "RunError")]:
        assert "22 values and 1 exception" in notebook.run(line).stdout
        assert notebook.value("map_results[:22]") == [22 // (22 - item) for item in range(22)]
        assert notebook.value("type(map_results[22]).__name__") == error
    assert "model" in kernel.run(f"%tpu_runs {failed} --restore").stdout


def test_each_item_retries_and_resumes_by_itself(kernel):
    kernel.run("""
def work(item):
    seen = []
    for epoch in tpu.epochs(2, seen=seen):
        if (tpu.attempt, epoch, item) == (1, 1, 5): os._exit(1)
        seen.append((item, tpu.attempt))
    return seen
first = tpu_magic.map(work, [4, 5], name="sweep", retries=1)
os.rename(".tpu_magic", "yesterday")
second = tpu_magic.map(work, [6, 5], name="sweep", resume_from="yesterday")
""")
    assert kernel.value("first, second") == ([[(4, 1)] * 2, [(5, 1), (5, 2)]], [[(6, 1)] * 2, [(5, 1), (5, 2)]])


@pytest.mark.parametrize("how", ["Interrupt", "Stop"])
def test_stopping_ends_all_items_and_starts_no_other(kernel, how):
    cell = kernel.start("tpu_magic.map(lambda item: (print('up'), time.sleep(999)), range(5))")
    kernel.until(lambda: cell.stdout.count("up") == 2, during=cell)
    kernel.manager.interrupt_kernel() if how == "Interrupt" else kernel.click("Stop")
    assert kernel.finish(cell).ename == {"Interrupt": "KeyboardInterrupt", "Stop": "RunError"}[how]
    assert "2 stopped, 3 waiting" in cell.summary and kernel.workers() == []
    kernel.run(re.search("`map_results`: `(.*)`", cell.summary)[1])
    assert kernel.value("[error.diagnosis.code for error in map_results]") == ["stopped"] * 5


def test_an_item_shows_its_whole_progress_and_a_stop_is_no_failure(kernel):
    cell = kernel.start("""
def work(item):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1).cuda())], item)
    for epoch in range(20 * item):
        for batch in DataLoader(range(5)):
            sys.modules["tpu_magic.worker.core"].current().look_ahead_at = 0
            optimizer.step()
        if epoch == 4: time.sleep(999)
    return "done"
tpu_magic.map(work, [0, 1, 2, 3])
""")
    shown = ["25%, epoch 5/20, batch 5/5", "12%, epoch 5/40, batch 5/5"]
    kernel.until(lambda: all(words in kernel.dashboard for words in shown), during=cell)
    kernel.click("Stop")
    said = "The map was stopped by the Stop button. Of its 4 items, 1 returned, 2 stopped, 1 never started."
    assert said in kernel.finish(cell).traceback and "failed" not in cell.text and "Interrupt" not in cell.text
    results = kernel.value("list(map(str, sys.last_value.results))")
    assert results[0] == "done" and "by the Stop button after 25 steps" in results[1]
    assert re.search(r"work\(\), item 2 .* item 2", kernel.run("%tpu_runs").summary)


@pytest.mark.heavy
def test_a_kernel_that_dies_leaves_no_item_running(new_kernel):
    kernel = new_kernel()
    kernel.run("%tpu_setup --device cpu --cores 2\nimport time, tpu_magic")
    cell = kernel.start("tpu_magic.map(lambda item: (print('up'), time.sleep(999)), range(2))")
    kernel.until(lambda: cell.stdout.count("up") == 2, during=cell)
    pids = [process.pid for process in kernel.workers()]
    kernel.manager.signal_kernel(9)
    until(lambda: not any(map(is_alive, pids)), "the items to end")
    assert len(pids) == 4


def test_the_time_limit_is_for_the_whole_map_and_a_changed_input_is_reported(kernel):
    kernel.use_clock()
    cell = kernel.attempt("""
seen = []
def work(item):
    for epoch in tpu.epochs(3, seen=seen):
        seen.append(clock.skip(100))
    clock.skip(100)
    return len(seen)
tpu_magic.map(work, "ab", cores=1, time_limit=250)
""")
    assert "1 stopped, 1 waiting" in cell.summary and "Stopped" in cell.html and "(time-limit)" in cell.traceback
    assert kernel.value("sys.last_value.results[0], seen") == (2, []) and "return it from the function" in cell.summary
