"""Runs that look like hangs and are none. Each is silent for longer than the shortened limits."""

import contextlib
import http.server
import signal
import threading
import time

import psutil
import pytest

SILENCE = 6
BUSY = f"end = time.monotonic() + {SILENCE}\n    while time.monotonic() < end: "


@pytest.fixture(autouse=True)
def short_limits(kernel):
    kernel.set_limits(mismatch=1, idle=3.5)


@pytest.mark.parametrize(
    ("layout", "work"),
    [
        ("2", BUSY + "pass"),
        ("2x2", BUSY + "torch.ones(50, 50).inverse"),
        ("2", BUSY + "open('weights', 'ab').write(b'x'); time.sleep(0.3)"),
        ("2", f"os.system('timeout {SILENCE} sh -c \"while :; do :; done\"')"),
        ("2", f"with tpu.patience('5m'): time.sleep({SILENCE})"),
    ],
    ids=["preprocessing", "evaluating", "saving", "a child process", "patience"],
)
def test_core_0_works_while_the_rest_wait(kernel, layout, work):
    kernel.run(f"%%tpu_train --cores {layout} --on-hang stop\nif tpu.is_master:\n    {work}\nxm.rendezvous('done')")
    assert any("waiting at a collective" in html for html in kernel.drawn)
    assert any("core 0: " in html and "line " in html for html in kernel.drawn)


def test_a_slow_download(kernel):
    class Trickle(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            for _ in range(2 * SILENCE):
                self.wfile.write(b"x")
                time.sleep(0.5)

    with http.server.HTTPServer(("127.0.0.1", 0), Trickle) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        kernel.run(f"""%%tpu_train --on-hang stop
import http.client
if tpu.is_master:
    connection = http.client.HTTPConnection("127.0.0.1", {server.server_port})
    connection.request("GET", "/")
    data = connection.getresponse().read()
xm.rendezvous("downloaded")
""")
    assert kernel.value("data") == b"x" * 2 * SILENCE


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
    cell = kernel.start("""%%tpu_train --on-hang stop --hang-timeout 3
while not os.path.exists("go"):
    print("alive")
    time.sleep(0.2)
""")
    kernel.until(lambda: "alive" in cell.stdout, during=cell)
    everyone = [psutil.Process(kernel.pid), kernel.launcher(), *kernel.workers()]
    with contextlib.ExitStack() as paused:
        for process in reversed(everyone):  # the kernel wakes first, and sees everyone else still silent
            process.send_signal(signal.SIGSTOP)
            paused.callback(process.send_signal, signal.SIGCONT)
        time.sleep(SILENCE)  # the pause itself
    seen = len(kernel.drawn)
    kernel.until(lambda: len(kernel.drawn) > seen + 2, during=cell)
    (kernel.directory / "go").touch()
    assert kernel.finish(cell).status == "ok"
