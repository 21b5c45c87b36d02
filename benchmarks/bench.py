"""Measures each figure beside its peers, interleaved, in real kernels. Arguments choose benchmarks by name."""

from __future__ import annotations

import contextlib
import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path

import nbformat
import psutil
from data import Data
from estimating import Estimating
from harness import IMPORTS, Kernel
from kernel_pair import Kernels
from measuring import compare, run_named, show
from speed import Speed
from starting import Starting
from throughput import Throughput

from tpu_magic.cli import main as command_line

TIMED_DRAWING = """
from tpu_magic.views.live.screens import WidgetScreen
drawings, draw = [], globals().get("draw", WidgetScreen.draw)
def timed_draw(screen, scene):
    at, used = time.monotonic(), time.thread_time()
    draw(screen, scene)
    drawings.append((at, time.thread_time() - used))
WidgetScreen.draw = timed_draw
"""
FAILING = """%%tpu_train
model = tpu.replicate(nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(99):
    model(torch.ones(2).to(tpu.device)).sum().backward()
    tpu.step(optimizer)
    time.sleep(0.1)  # as a host waits for its chip
    if (step, tpu.rank) == (8, 3):
        {mark}
        1 / 0
"""


class Watching:
    """What the kernel uses, and how soon it reacts."""

    def __init__(self, kernels: Kernels) -> None:
        self.directory, self.ours = kernels.directory, kernels.ours

    def kernel_cpu(self) -> None:
        for names in (3, 30, 300):
            print(f" {names} names")
            self._kernel_cpu(names)

    def _kernel_cpu(self, names: int) -> None:
        self.ours.run(f"names = {names}\n{TIMED_DRAWING}")
        cell = self.ours.start("""%%tpu_train --mode cores
idle = torch.optim.SGD([nn.Parameter(torch.ones(1).to(tpu.device))], 0.1)
for step in range(120):  # every chart has as many points as it will ever have
    idle.step()
    tpu.log(**{f"name {number}": np.random.rand() for number in range(names)})
model = tpu.replicate(nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for x in tpu.loader(torch.ones(10**6, 2), 2, num_workers=4):
    optimizer.zero_grad()
    model(x).sum().backward()
    xm.optimizer_step(optimizer)
    if (step := step + 1) % 10 == 0:
        tpu.log(**{f"name {number}": np.random.rand() for number in range(names)})
""")
        self.ours.until(lambda: self.ours.dashboard.count("with 4 workers") == 8 and "<svg" in self.ours.dashboard)
        process, redraws, began = psutil.Process(self.ours.pid), [], time.monotonic()

        def share() -> float:
            start, used, drawn = time.monotonic(), sum(process.cpu_times()[:2]), len(self.ours.drawn)
            self.ours.until(lambda: time.monotonic() > start + 5)
            redraws.append((len(self.ours.drawn) - drawn) / (time.monotonic() - start))
            return 100 * (sum(process.cpu_times()[:2]) - used) / (time.monotonic() - start)

        compare("% of a CPU", 4, kernel=share)
        print(f"  {statistics.median(redraws):.1f} widget updates a second")
        ended = time.monotonic()
        self.ours.manager.interrupt_kernel()
        self.ours.finish(cell)
        seconds = self.ours.value(f"sum(took for at, took in drawings if {began} <= at < {ended})")
        print(f"  of which drawing {100 * seconds / (ended - began):.2f}%; the summary has {len(cell.html) // 1000} KB")

    def reactions(self) -> None:
        kernel, mark = self.ours, "open('time-0', 'w').write(str(time.monotonic()))"

        def since_mark() -> float:
            return time.monotonic() - float((self.directory / "time-0").read_text())

        def error() -> float:
            """Until it is drawn, in the middle of a training whose weights are then rescued."""
            cell = kernel.start(FAILING.format(mark=mark))
            while "ZeroDivisionError" not in kernel.dashboard and not cell.error:
                kernel.client.iopub_channel.socket.poll(100)
                kernel.listen()
            took = since_mark()
            kernel.finish(cell)
            rescues.append(since_mark())
            return took

        def deadlock() -> float:
            self._cell = kernel.start(
                f"%%tpu_train\nif tpu.attempt == 2:\n    print('again')\nelif tpu.rank == 3:\n    {mark}\n"
                "else:\n    xm.rendezvous('x')"
            )
            kernel.until(lambda: "Reset and retry" in kernel.buttons, during=self._cell)
            took = since_mark()
            retries.append(retry())
            return took

        def retry() -> float:
            start = time.monotonic()
            kernel.click("Reset and retry")
            kernel.until(lambda: "again" in self._cell.stdout)
            took = time.monotonic() - start
            kernel.finish(self._cell)
            return took

        retries, rescues = list[float](), list[float]()
        compare("s", 9, exception_to_screen=error, deadlock_to_alarm=deadlock)
        show("exception to the rescue's end", "s", rescues)
        show("click to first line", "s", retries)

    def map_items(self) -> None:
        def each() -> float:
            start = time.monotonic()
            self.ours.run("__import__('tpu_magic').map(abs, range(64));")
            return (time.monotonic() - start) / 64

        compare("s an item", 3, map=each)

    def small_things(self) -> None:
        def timed(kernel: Kernel, line: str) -> float:
            kernel.run(f"import time\nstart = time.monotonic()\n{line}\ntook = time.monotonic() - start")
            return float(kernel.value("took * 1000"))

        def load() -> float:
            kernel = Kernel(self.directory)
            try:
                return timed(kernel, "%load_ext tpu_magic")
            finally:
                kernel.close()

        compare("ms", 5, load_ext=load, second_setup=lambda: timed(self.ours, "%tpu_setup --device cpu"))

    def growth(self) -> None:
        def check(cells: int) -> float:
            sources = ["import torch_xla.core.xla_model as xm", *["device = xm.xla_device()\n!ls"] * cells]
            path, copy = self.directory / "a.ipynb", self.directory / "b.ipynb"
            nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))), path)
            start = time.monotonic()
            with contextlib.redirect_stdout(None):
                command_line(["check", str(path), "--fix", str(copy)])
            return time.monotonic() - start

        def run(code: str) -> float:
            self.ours.run("%reset -f")
            start = time.monotonic()
            self.ours.run(f"%%tpu_train --mode cores --cores 2\n{code}")
            return time.monotonic() - start

        compare("s", 3, check_200_cells=lambda: check(200), check_2000_cells=lambda: check(2000))
        results, metrics = (
            "globals().update({{f'a{{i}}': [i] for i in range({})}})",
            "tpu.log(**{{f'a{{i}}': i for i in range({})}})",
        )
        compare("s", 3, **{f"{n}_results": functools.partial(run, results.format(n)) for n in (1, 1000, 10_000)})
        compare("s", 3, **{f"{n}_metrics": functools.partial(run, metrics.format(n)) for n in (1, 200, 2000)})
        self.ours.run(IMPORTS)

    def explain(self) -> None:
        line = "[rank3]: \x1b[32mINFO\x1b[0m step 1200 of torch_xla training, loss 0.31, process memory fine\r\n"
        for megabytes in (10, 100):
            (self.directory / "log").write_text(line * (megabytes * 10**6 // len(line)))
            start = time.monotonic()
            command_line(["explain", str(self.directory / "log")])
            print(f"  {megabytes} MB: {time.monotonic() - start:.1f} s")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Kernels(Path(folder))) as pair:
        run_named(
            [Starting(pair), Throughput(pair), Speed(pair), Estimating(pair), Data(pair), Watching(pair)], sys.argv[1:]
        )
