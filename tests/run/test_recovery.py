import re

import pytest

from tpu_magic.options import RunOptions
from tpu_magic.run.retries import RetryPolicy

HANGS_ONCE = """%%tpu_train {flags}
while tpu.attempt == 1 and tpu.rank == 1 and not os.path.exists("go"):
    time.sleep(0.05)
xm.rendezvous("together")
attempt = tpu.attempt
"""
ALARM = {"Reset", "Reset and retry", "Keep waiting"}


def hang(kernel, stop_on_error=False, **limits):
    kernel.set_limits(idle=2, **limits)
    kernel.run("precious, order = [1], []")
    cell = kernel.start(HANGS_ONCE.format(flags=""), stop_on_error=stop_on_error)
    kernel.until(lambda: set(kernel.buttons) == ALARM, "the alarm", during=cell)
    return cell


def test_reset_and_retry_then_queued_cells_in_order(kernel):
    cell = hang(kernel, stop_on_error=True)
    assert "stall" in kernel.dashboard and re.search(r"stops in <b>1[45]:\d\d", kernel.dashboard)
    queued = [kernel.start(f"order.append(({number}, attempt))") for number in range(2)]
    kernel.click("Reset and retry", during=cell)
    assert [kernel.finish(each).status for each in (cell, *queued)] == ["ok"] * 3
    assert kernel.value("precious, order") == ([1], [(0, 2), (1, 2)])
    assert kernel.last("(run.status, run.attempts, run.diagnosis)") == ("succeeded", 2, None)


def test_reset_proves_the_runtime_and_skips_queued_cells(kernel):
    cell = hang(kernel, stop_on_error=True)
    queued = kernel.start("order.append(1)")
    kernel.click("Reset", during=cell)
    assert kernel.finish(cell).ename == "RunError" and kernel.finish(queued).status == "aborted"
    assert "The reset is done" in cell.summary
    kernel.until(lambda: kernel.attempt("pass").status == "ok", "the kernel to take cells again")
    assert kernel.value("precious, order") == ([1], [])
    assert kernel.last("(run.status, run.diagnosis.code, run.diagnosis.cores)") == ("hung", "stall", [1])


def test_keep_waiting_and_stop(kernel):
    cell = hang(kernel)
    kernel.click("Keep waiting", during=cell)
    kernel.until(lambda: "Still hung" in kernel.dashboard and "stall" in kernel.dashboard, during=cell)
    kernel.click("Stop", during=cell)
    assert kernel.finish(cell).ename == "RunError" and "stall" in cell.html
    assert kernel.last("(run.status, run.diagnosis.code, run.diagnosis.cores)") == ("stopped", "stall", [1])
    assert float(re.search(r"([\d.]+) s hung", cell.summary)[1]) >= 2


def test_a_page_that_asks_each_widget_for_its_state_is_answered(kernel):
    """As JupyterLab does after a reload, if the kernel was slow to give all states at once."""
    cell = hang(kernel)
    requests = {kernel.tell_widget(key, method="request_state") for key in kernel.buttons.values()}
    kernel.until(lambda: requests <= kernel.answered, "the states", during=cell)
    kernel.click("Reset and retry", during=cell)
    assert "Succeeded" in kernel.succeed(cell).html


def test_the_alarm_clears_itself(kernel):
    kernel.set_limits(idle=2)
    cell = kernel.start("""%%tpu_train
while not os.path.exists("go"):
    time.sleep(0.05)
while not os.path.exists("end"):
    torch_xla.sync()
    time.sleep(0.05)
""")
    kernel.until(lambda: set(kernel.buttons) == ALARM, during=cell)
    (kernel.directory / "go").touch()
    kernel.until(lambda: set(kernel.buttons) == {"Stop"} and "stall" not in kernel.dashboard, during=cell)
    (kernel.directory / "end").touch()
    assert kernel.finish(cell).status == "ok" and kernel.last("run.attempts") == 1


def test_an_unanswered_alarm_stops_the_run(kernel):
    cell = hang(kernel, unanswered=3)
    assert kernel.finish(cell).ename == "RunError" and kernel.last("run.status") == "hung"
    assert len({match for html in kernel.drawn for match in re.findall(r"stops in <b>0:0(\d)", html)}) > 1


@pytest.mark.parametrize("flags", ["--on-hang retry", "--retries 1"])
def test_retrying_by_itself(kernel, flags):
    kernel.set_limits(idle=2)
    cell = kernel.run(HANGS_ONCE.format(flags=flags))
    assert kernel.value("attempt") == 2 and "Attempt 1 hung (stall)" in cell.summary


@pytest.mark.heavy
def test_in_an_unfamiliar_kernel_interrupt_resets(kernel):
    kernel.set_limits(idle=2)
    kernel.run("precious = 1\nhandlers = get_ipython().kernel.shell_handlers\nclose = handlers.pop('comm_close')")
    cell = kernel.start(HANGS_ONCE.format(flags=""))
    kernel.until(lambda: "use Interrupt" in kernel.dashboard, during=cell)
    assert kernel.buttons == {}
    kernel.manager.interrupt_kernel()
    assert kernel.finish(cell).ename == "KeyboardInterrupt" and kernel.last("run.status") == "stopped"
    assert "Hang (stall)" in cell.stderr and "stall" in cell.traceback and "The reset is done" in cell.summary
    kernel.run("handlers['comm_close'] = close")
    launcher = kernel.launcher().pid
    assert "Add up values" in kernel.run("%tpu_reset").text
    assert kernel.launcher().pid != launcher
    kernel.run("%%tpu_train\nseen = precious, tpu.world_size")
    assert kernel.value("seen") == (1, 2)


def test_retries_go_on_only_while_attempts_advance():
    policy = RetryPolicy(RunOptions(retries=9), 3)
    positions = ["1", "2", "3", "3", "3"]
    assert [policy.wants_another("failed", "core-crashed", 5, at, True) for at in positions] == [True] * 4 + [False]
    assert not RetryPolicy(RunOptions(retries=9), 3).wants_another("failed", "user-error", 5, None, True)
