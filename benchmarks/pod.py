"""A pod of two made-up hosts, and the watching of a large one. Only under scripts/isolated_for_ray.sh."""

from __future__ import annotations

import contextlib
import sys
import tempfile
import time
from pathlib import Path

from cluster import Cluster
from harness import IMPORTS, Kernel
from kernel_pair import ONE_OP
from many_hosts import ManyHosts
from measuring import compare, ratio, run_named, show

from tpu_magic.protocol.outcome import Run
from tpu_magic.run.core_group import usual_tick
from tpu_magic.run.reporting.presenter import Presenter
from tpu_magic.views.scene import Heading

RAY_TRAIN = """
import ray, ray.train.torch
ray.init(ADDRESS, log_to_driver=False)
def loop(folder):
    import os, time, torch, torch_xla
    (torch.ones(2).to(torch_xla.device()) + 1).cpu()
    open(f"{folder['path']}/time-{ray.train.get_context().get_world_rank()}", "w").write(str(time.monotonic()))
def fit():
    ray.train.torch.TorchTrainer(
        loop,
        train_loop_config={"path": os.getcwd()},
        scaling_config=ray.train.ScalingConfig(
            num_workers=4, resources_per_worker={"CPU": 0.5}, placement_strategy="SPREAD"
        ),
        run_config=ray.train.RunConfig(storage_path=os.path.abspath("ray")),
    ).fit()
"""
DESCRIPTION = {"secrets": [], "source": "", "definitions": {}, "versions": {}, "settings": {}, "label": ""}


def watch_many(hosts: int, seconds: float) -> float:
    """In a kernel, with the live dashboard and the record. Returns the share of a CPU, less that of making reports."""
    from IPython import get_ipython

    from tpu_magic.views.live.screens import screen_for

    pod, run = ManyHosts(hosts), Run("simulated", Path(tempfile.mkdtemp(dir="."), "run").absolute(), "running")
    presenter = Presenter(run, Heading(pod.layout, "cores"), screen_for(get_ipython()), lambda: DESCRIPTION)
    began, used, making = time.monotonic(), time.process_time(), 0.0
    while (now := time.monotonic() - began) < seconds:
        time.sleep(usual_tick(pod.layout))
        making -= time.thread_time()
        report = pod.report(now)
        making += time.thread_time()
        presenter.show(pod.monitor.update(report, now, presenter.pressed()))
    assert not presenter.fault_guard.turned_off, presenter.fault_guard.turned_off
    return 100 * (time.process_time() - used - making) / seconds


class PodBenchmarks:
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    @contextlib.contextmanager
    def _pod(self):
        (hidden := self._directory / "hidden").mkdir(exist_ok=True)
        with contextlib.closing(Cluster(hidden)) as cluster:
            with contextlib.closing(Kernel(hidden, **cluster.credentials)) as ours:
                ours.run(f"%load_ext tpu_magic\n%tpu_setup --ray {cluster.address} --device cpu --cores 2\n{IMPORTS}")
                yield cluster, ours

    def _until_written(self, kernel: Kernel, code: str) -> float:
        start = time.monotonic()
        kernel.run(code)
        return max(float(path.read_text()) for path in kernel.directory.glob("time-*")) - start

    def warm_start(self) -> None:
        with self._pod() as (cluster, ours), contextlib.closing(Kernel(self._directory, **cluster.credentials)) as peer:
            ours.run(ONE_OP.format(first="pass"))
            peer.run(f"import os\nADDRESS = {cluster.address!r}\n{RAY_TRAIN}")
            watched, train = compare(
                "s",
                3,
                watched=lambda: self._until_written(ours, "%%tpu_train\nwork(tpu.rank)"),
                ray_train=lambda: self._until_written(peer, "fit()"),
            )
            ratio("times faster than Ray Train", train, watched)

    def lost_host(self) -> None:
        """Until the run has ended with `host-lost`. One run each."""
        with self._pod() as (cluster, ours):
            for how in ("suspend", "kill"):
                cell = ours.start("%%tpu_train --mode cores\nprint('on')\ntime.sleep(999)")
                ours.until(lambda cell=cell: "on" in cell.stdout, during=cell)
                start, processes = time.monotonic(), cluster.processes(1)
                for process in processes:
                    getattr(process, how)()
                assert "host-lost" in ours.finish(cell).traceback
                show(how, "s", [time.monotonic() - start])
                for process in processes if how == "suspend" else ():
                    process.resume()

    def many_hosts(self) -> None:
        with contextlib.closing(Kernel(self._directory)) as kernel:
            kernel.run(f"import sys\nsys.path.insert(0, {str(Path(__file__).parent)!r})\nfrom pod import watch_many")
            for hosts in (16, 32, 64, 128):
                kernel.run(f"share = watch_many({hosts}, 8)")
                share, tick = kernel.value("share"), usual_tick(ManyHosts(hosts).layout)
                print(f"  {hosts} hosts: {share:.1f}% of a CPU, {share / 100 * tick / hosts / 4 * 1e6:.0f} µs a core")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        run_named([PodBenchmarks(Path(folder))], sys.argv[1:])
