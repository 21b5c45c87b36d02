"""Runs that look like hangs and are none. Each is silent for longer than the shortened limits."""

import contextlib
import http.server
import re
import signal
import threading
import time

import psutil
import pytest

IDLE = 2.5
BUSY = "while not os.path.exists('go'): "


@pytest.fixture(autouse=True)
def short_limits(kernel):
    kernel.set_limits(mismatch=1, idle=IDLE)


def outlast_the_limit(kernel, cell):
    """Lets the cell end once the watchdog has seen core 0 go without progress for well over the limit."""
    silence = re.compile(r"core 0: \w+ for ([\d.]+) s at .*?line \d")
    kernel.until(lambda: (seen := silence.search(kernel.dashboard)) and float(seen[1]) > IDLE + 1, during=cell)
    (kernel.directory / "go").touch()
    kernel.succeed(cell)


@pytest.mark.parametrize(
    ("layout", "work"),
    [
        ("2", BUSY + "pass"),
        ("2x2", BUSY + "torch.eye(50).inverse()"),
        ("2", BUSY + "open('weights', 'ab').write(b'x'); time.sleep(0.3)"),
        ("2", "os.system('while [ ! -e go ]; do :; done')"),
        ("2", f"with tpu.patience('5m'):\n        {BUSY}time.sleep(0.2)"),
    ],
    ids=["preprocessing", "evaluating", "saving", "a child process", "patience"],
)
def test_core_0_works_while_the_rest_wait(kernel, layout, work):
    code = f"%%tpu_train --cores {layout} --on-hang stop\nif tpu.is_master:\n    {work}\nxm.rendezvous('done')"
    outlast_the_limit(kernel, kernel.start(code))
    assert any("waiting at a collective" in html for html in kernel.drawn)


def test_a_slow_download(kernel):
    sent = []

    class Trickle(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            while not (kernel.directory / "go").exists():
                sent.append(self.wfile.write(b"x"))
                time.sleep(0.3)

    with http.server.HTTPServer(("127.0.0.1", 0), Trickle) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        cell = kernel.start(f"""%%tpu_train --on-hang stop
import http.client
if tpu.is_master:
    connection = http.client.HTTPConnection("127.0.0.1", {server.server_port})
    connection.request("GET", "/")
    data = connection.getresponse().read()
xm.rendezvous("downloaded")
""")
        outlast_the_limit(kernel, cell)
    assert kernel.value("data") == b"x" * sum(sent) != b""


def test_a_compile_that_outlasts_the_hang_timeout(kernel):
    kernel.run("""%%tpu_train --cores 1 --on-hang stop --hang-timeout 2
import torch_xla.debug.metrics as metrics
# Larger and larger graphs, until one has taken long enough on this machine.
layers, longest = 100, 0
while longest < 3:
    with tpu.patience("5m"):
        x = torch.ones(4, 4).to(tpu.device)
        for layer in range(layers):
            x = torch.softmax(x @ x.t(), layer % 2).sin() + x.cumsum(0)
    start = time.monotonic()
    torch_xla.sync(wait=True)
    layers, longest = layers * 2, time.monotonic() - start
""")
    assert any("compiling" in html for html in kernel.drawn)


def test_the_whole_machine_pauses_and_resumes(kernel):
    clock = kernel.use_clock()
    clock.arrive()
    cell = kernel.start("""%%tpu_train --on-hang stop --hang-timeout 3
while not os.path.exists("go"):
    print("alive", time.time())
    time.sleep(0.2)
""")
    kernel.until(lambda: "alive" in cell.stdout, during=cell)
    everyone = [psutil.Process(kernel.pid), kernel.launcher(), *kernel.workers()]
    with contextlib.ExitStack() as paused:
        for process in reversed(everyone):  # the kernel wakes first, and sees everyone else still silent
            process.send_signal(signal.SIGSTOP)
            paused.callback(process.send_signal, signal.SIGCONT)
        clock.skip(3600)
    seen = len(kernel.drawn)
    kernel.until(lambda: len(kernel.drawn) > seen + 2, during=cell)
    (kernel.directory / "go").touch()
    assert kernel.finish(cell).status == "ok"


def outlast_the_timeout(kernel, code, flags="--hang-timeout 2"):
    """The cell's `ready` marks where the run begins to look like a hang."""
    clock = kernel.use_clock()
    cell = kernel.start(f"%%tpu_train --on-hang stop {flags}\nready = clock.arrive\n{code}")
    kernel.until(lambda: clock() > 2 * IDLE, during=cell)
    (kernel.directory / "go").touch()
    kernel.succeed(cell)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "work",
    [
        f"x = torch.ones(4).to(tpu.device); ready()\n    {BUSY}(x * 2).sum().item(); time.sleep(0.3)",
        f"ready()\n    {BUSY}sum(range(10**6)); print('working')",
        f"ready()\n    {BUSY}os.system('date +%N'); time.sleep(0.3)",
        "program = __import__('subprocess').Popen('while [ ! -e go ]; do date; sleep 0.3; done', shell=True); ready()"
        "\n    while program.poll() is None: time.sleep(0.2)",
        "thread = threading.Thread(target=report); thread.start(); thread.join()",
        "__import__('concurrent.futures').futures.ThreadPoolExecutor().submit(report).result()",
    ],
    ids=[
        "evaluating on the device",
        "the same line with work",
        "a program prints",
        "a program that is polled",
        "a joined thread",
        "a future",
    ],
)
def test_what_counts_as_progress_under_a_hang_timeout(kernel, work):
    report = f"def report():\n    ready()\n    {BUSY}print(time.time()); time.sleep(0.3)"
    outlast_the_timeout(kernel, f"{report}\nif tpu.is_master:\n    {work}\nxm.rendezvous('done')")


def test_a_device_that_drains_its_queue(kernel):
    kernel.use_clock()
    kernel.run("""%%tpu_train --on-hang stop --hang-timeout 2
from tpu_magic.backends.xla.virtual.device import Operation
combine = Operation.combine
Operation.combine = lambda *args: time.sleep(0.25) or combine(*args)
x = torch.ones(1).to(tpu.device)
for step in range(20):
    x = xm.all_reduce("max", x) + 1
    torch_xla.sync()
clock.arrive()
""")
    assert kernel.value("x.item()") == 21


@pytest.mark.heavy
@pytest.mark.parametrize(
    "lone", ["xm.all_reduce('sum', total)", "total.cpu()", "torch_xla.sync(); total.item()", "(x + 1).item()"]
)
def test_lone_calls_and_reads_that_a_tpu_survives(kernel, lone):
    code = f"""%%tpu_train --on-hang stop
x = torch.ones(1).to(tpu.device)
total = xm.all_reduce("sum", x)
if tpu.is_master: {lone}
torch_xla.sync()
if tpu.is_master:
    with tpu.patience("5m"):
        {BUSY}time.sleep(0.2)
xm.rendezvous("done")
"""
    outlast_the_limit(kernel, kernel.start(code))
