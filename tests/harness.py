"""Drives a real ipykernel the way a front end does."""

import ast
import contextlib
import os
import queue
import re
import sys
import time
import uuid
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

import psutil
from clock import Clock
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec

DEADLINE = int(os.environ.get("TEST_DEADLINE", 240))
TAG = "HARNESS_TAG"
ROOT = Path(__file__).parents[1]
# Runs the command that follows with loopback as its only network.
OFFLINE = [
    "unshare",
    *["--map-root-user"] * (os.geteuid() != 0),
    "--net",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
IMPORTS = """
import os, sys, time, signal, threading
os.environ["TORCH_WARM_POOL"] = "0"  # or the kernel itself has helper processes, up to torch 2.8
import numpy as np, torch, torch.nn as nn, torch.nn.functional as F, torch_xla
import torch_xla.core.xla_model as xm, torch_xla.runtime as xr
import torch_xla.distributed.xla_multiprocessing as xmp, torch_xla.distributed.parallel_loader as pl
from torch.utils.data import DataLoader, Dataset, TensorDataset
del os.environ["TORCH_WARM_POOL"]
"""
# For either backend.
PLAIN_IMPORTS = """
import os, sys, time, signal, threading, tpu_magic
import torch, torch.nn as nn, torch.nn.functional as F, torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, TensorDataset
"""
HAS_TORCH_TPU = find_spec("torch_tpu") is not None
# What computes. Without the CPU plug-in, TorchTPU's virtual cores use plain tensors on the host.
DEVICES = {"plugin": {}, "fusing": {"TORCH_TPU_DEFER_AND_FUSE": "1"}, "host": {"TPU_MAGIC_CPU_PLUGIN": "0"}}
DEVICES = DEVICES if HAS_TORCH_TPU else {"xla": {}}
# For a cell that is about to kill its core, and must not race the thread that sends the logged values.
SEND_METRICS = "__import__('sys').modules['tpu_magic.worker.core'].current().scalars.publish(); tpu.gather(0)"
SESSION = "__import__('tpu_magic.run.session').run.session.current_session()"


def until(condition, what="the condition", deadline=DEADLINE):
    start = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - start
        assert waited < deadline, f"gave up waiting for {what}"
        time.sleep(min(0.002 + waited / 20, 0.05))
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def tagged(tag):
    """Every living process that descends from one started with this tag."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(TAG) == tag and is_alive(process.pid):
                found.append(process)
    return found


def clean_environment(**extra):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("KAGGLE", "COLAB", "PYTEST_"))}
    return {
        **inherited,
        "TPU_SKIP_MDS_QUERY": "1",
        "PJRT_DEVICE": "CPU",
        "HF_HUB_OFFLINE": "1",
        "TPU_MAGIC_TORCH_INDEX": "",
        "PYTHONPATH": str(ROOT / "tests"),  # for the clock
        **extra,
    }


@dataclass
class Cell:
    id: str
    stdout: str = ""
    stderr: str = ""
    error: dict | None = None
    displays: list = field(default_factory=list)
    messages: int = 0
    reply: dict | None = None
    idle: bool = False
    # Of `input`, while it waits for an answer.
    prompt: str | None = None

    @property
    def status(self):
        return self.reply["status"]

    @property
    def ename(self):
        return self.error and self.error["ename"]

    @property
    def traceback(self):
        return re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(self.error["traceback"])) if self.error else ""

    @property
    def summary(self):
        return self.displays[-1]["text/plain"]

    @property
    def html(self):
        return self.displays[-1]["text/html"]

    @property
    def text(self):
        return "\n".join([self.stdout, self.stderr, *(d.get("text/plain", "") for d in self.displays), self.traceback])


class Kernel:
    def __init__(self, directory, python=sys.executable, offline=False, **environment):
        self.directory, self.tag = directory, uuid.uuid4().hex
        self.manager = KernelManager()
        # No history database shared between kernels.
        argv = [
            *OFFLINE * offline,
            str(python),
            "-m",
            "ipykernel_launcher",
            "-f",
            "{connection_file}",
            "--HistoryManager.enabled=False",
        ]
        self.manager._kernel_spec = KernelSpec(argv=argv, language="python")
        self.manager.transport, self.manager.ip = "ipc", f"/tmp/tpu-magic-test-{self.tag}"
        self.manager.start_kernel(cwd=str(directory), env=clean_environment(**{TAG: self.tag}, **environment))
        self._connect()

    def _connect(self):
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(DEADLINE)
        self.cells, self.widgets, self.drawn = {}, {}, []
        # The requests that a widget's message has named as its parent.
        self.answered = set()
        self.pid = self.manager.provisioner.pid

    def restart(self, now=False):
        self.client.stop_channels()
        self.manager.restart_kernel(now=now)
        self._connect()

    def start(self, code, attended=True, stop_on_error=False):
        """With `stop_on_error`, the kernel also skips a cell that arrives just after the error."""
        cell = Cell(self.client.execute(code, allow_stdin=attended, stop_on_error=stop_on_error))
        self.cells[cell.id] = cell
        return cell

    def _absorb(self, message):
        kind, content = message["msg_type"], message["content"]
        if kind == "comm_open":
            self.widgets[content["comm_id"]] = content["data"].get("state", {})
        elif kind == "comm_msg" and content["comm_id"] in self.widgets:
            state = content["data"].get("state", {})
            self.answered.add(message["parent_header"].get("msg_id"))
            self.widgets[content["comm_id"]].update(state)
            if isinstance(state.get("value"), str):
                self.drawn.append(state["value"])
        elif kind == "comm_close":
            self.widgets.pop(content["comm_id"], None)
        if not (cell := self.cells.get(message["parent_header"].get("msg_id"))):
            return
        cell.messages += 1
        if kind == "stream":
            setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
        elif kind == "error":
            cell.error = content
        elif kind in ("display_data", "update_display_data", "execute_result"):
            cell.displays.append(content["data"])
        elif kind == "execute_reply":
            cell.reply = content
        elif kind == "input_request":
            cell.prompt = content["prompt"]
        elif kind == "status":
            cell.idle = content["execution_state"] == "idle"

    def listen(self):
        for receive in (self.client.get_stdin_msg, self.client.get_iopub_msg, self.client.get_shell_msg):
            with contextlib.suppress(queue.Empty):
                while True:
                    self._absorb(receive(timeout=0))

    def listen_once(self):
        self._absorb(self.client.get_iopub_msg(timeout=DEADLINE))

    def until(self, condition, what="the condition", during=None):
        """With `during`, fails at once if that cell ends first."""

        def check():
            self.listen()
            value = condition()
            assert value or not (during and during.reply and during.idle), f"ended before {what}:\n{during.text}"
            return value

        return until(check, what)

    def finish(self, cell):
        def is_over():
            if is_alive(self.pid):
                return cell.reply and cell.idle
            self.listen()
            assert cell.reply, f"the kernel died:\n{cell.text}"
            return True

        self.until(is_over, "the end of the cell")
        return cell

    def attempt(self, code, attended=True):
        return self.finish(self.start(code, attended))

    def run(self, code, attended=True):
        return self.succeed(self.start(code, attended))

    def succeed(self, cell):
        assert self.finish(cell).status == "ok", cell.text
        assert "tpu_magic had a fault" not in cell.text, cell.text
        return cell

    def fail(self, code, attended=True):
        """Runs a cell that must raise RunError, and returns it with the run's diagnosis."""
        cell = self.attempt(code, attended)
        assert cell.ename == "RunError", cell.text
        return cell, self.diagnosis()

    def assert_refused(self, setup, messages):
        """Runs each line on the cores. `messages` has, by line, a part of the error that it must raise."""
        self.run(
            f"%%tpu_train --mode cores --out said\n{setup}\nsaid = []\n"
            + "".join(
                f"try: {line}; said.append('no error')\nexcept (TypeError, ValueError) as e: said.append(str(e))\n"
                for line in messages
            )
        )
        for (line, part), said in zip(messages.items(), self.value("said"), strict=True):
            assert part in said, f"{line}: {said}"

    def value(self, expression):
        return ast.literal_eval(self.run(f"print(repr(({expression})))").stdout)

    def last(self, expression):
        return self.value(f"(lambda run: ({expression}))(__import__('tpu_magic').last_run())")

    def diagnosis(self):
        return Found(**self.last("vars(run.diagnosis)"))

    def warnings(self):
        return {warning["code"]: Found(**warning) for warning in self.last("[vars(w) for w in run.warnings]")}

    def set_limits(self, **limits):
        """Shortens the watchdog's minutes to seconds."""
        self.run(f"{SESSION}.limits = __import__('tpu_magic.limits').limits.Limits(**{limits!r})")

    def use_clock(self, parties=1):
        """Later runs get a clock that stands still until so many have called `clock.arrive()`."""
        self.run(
            f"{SESSION}.clock = clock = "
            f"__import__('clock').Clock(__import__('pathlib').Path({str(self.directory)!r}), {parties})"
        )
        return Clock(self.directory, parties)

    @property
    def dashboard(self):
        return "".join(s["value"] for s in self.widgets.values() if s.get("_model_name") == "HTMLModel")

    @property
    def buttons(self):
        return {s["description"]: key for key, s in self.widgets.items() if s.get("_model_name") == "ButtonModel"}

    def click(self, label, during=None):
        key = self.until(lambda: self.buttons.get(label), f"the button {label}", during)
        self.tell_widget(key, method="custom", content={"event": "click"})

    def tell_widget(self, key, **data):
        message = self.client.session.msg("comm_msg", {"comm_id": key, "data": data})
        self.client.shell_channel.send(message)
        return message["msg_id"]

    def prompt(self, cell):
        return self.until(lambda: cell.prompt, "a prompt", cell)

    def type(self, cell, line, expecting=None):
        """Answers the cell's prompt. With `expecting`, waits for that text and the next prompt."""
        self.prompt(cell)
        cell.prompt, before = None, len(cell.stdout)
        self.client.input(line)
        if expecting is not None:
            self.prompt(cell)
            until(lambda: self.listen() or expecting in cell.stdout[before:], f"{expecting!r} in {cell.stdout!r}", 20)
        return cell.stdout[before:]

    def workers(self):
        """All processes of this kernel but itself and its launcher."""
        found = []
        for process in tagged(self.tag):
            with contextlib.suppress(psutil.Error):
                if process.pid != self.pid and not self._is_launcher(process):
                    found.append(process)
        return found

    def _is_launcher(self, process):
        return process.ppid() == self.pid and "tpu_magic.worker.launcher" in " ".join(process.cmdline())

    def launcher(self):
        for process in psutil.Process(self.pid).children():
            with contextlib.suppress(psutil.Error):
                if self._is_launcher(process):
                    return process
        return None

    def close(self):
        self.client.stop_channels()
        # Only the kernel, and as brutally as possible: all else has to go by itself.
        self.manager.shutdown_kernel(now=True)
        try:
            until(lambda: not tagged(self.tag), "the kernel's processes to end", 60)
        finally:
            for process in tagged(self.tag):
                process.kill()


@dataclass
class Found:
    code: str
    message: str
    fix: str
    cores: list
    details: str
