from harness import SESSION
from made_up_tpu import make_tpu


def test_the_guard(new_kernel):
    # No such device exists, so anything that starts the runtime for it fails in another way than the guard does.
    kernel = new_kernel(PJRT_DEVICE="STANDIN")
    kernel.run("from tpu_magic.backends.xla.guard import XlaGuard\nguard = XlaGuard()\nguard.arm()")
    kernel.run("import os, torch, torch_xla, torch_xla.core.xla_model as xm, torch_xla.runtime as xr")
    seizing = [
        "torch_xla.device()",
        "xr.world_size()",
        "xm.is_master_ordinal()",
        "torch.nn.Linear(1, 1).to('xla')",
        "torch.tensor([1], device=torch.device('xla'))",
        "torch.full((1,), 2.0, device='xla')",
        "torch.randn(1, device='xla:0')",
        "import torch_xla.debug.profiler as xp\nwith xp.Trace('step'): pass",
        "xr.global_runtime_device_count()",
        "xm.xla_replication_devices(['xla:0'])",
    ]
    for line in seizing:
        assert "put `%%tpu_train` at the top" in kernel.attempt(line).traceback, line
    kernel.run("import gc, threading\n(other := threading.Thread(target=gc.collect)).start()\nother.join()")
    assert kernel.value("torch_xla._XLAC._xla_runtime_is_initialized()") is False
    kernel.run("guard.disarm()\nassert torch_xla._XLAC._xla_get_devices.__name__ != '_refuse'\nguard.arm()")
    kernel.run("w = torch.tensor([1.0], requires_grad=True)\n(w * 3).to('cpu').sum().backward()")
    kernel.run("@torch.jit.script\ndef scripted():\n    return torch.tensor([2])")
    assert kernel.value("w.grad.item(), scripted().item(), guard.disarm()") == (3, 2, False)
    assert kernel.run("!echo $PJRT_DEVICE").stdout.strip() == "STANDIN"
    for line in seizing:
        assert kernel.attempt(line).ename == "SetupError", line


def test_the_guard_leaves_a_runtime_that_has_started_alone(new_kernel):
    kernel = new_kernel()
    kernel.run("import torch, torch_xla\ntorch_xla.device()")
    assert kernel.run("from tpu_magic.backends.xla.guard import XlaGuard\nXlaGuard().arm()").stderr == ""
    assert kernel.value("torch.ones(2).to('xla').sum().item()") == 2


def test_setup_on_a_tpu_arms_the_guard_unless_told_not_to(new_kernel, tmp_path):
    node = make_tpu(tmp_path / "root")[0]
    kernel = new_kernel(PJRT_DEVICE="STANDIN")
    kernel.run(f"{SESSION}.host.root = __import__('pathlib').Path({str(tmp_path / 'root')!r})")
    # Held as it is, setup stops before it could start anything for the made-up TPU.
    kernel.run(f"import os, torch_xla\nheld = open({str(node)!r})")
    # The last setup follows a start that failed, which torch_xla 2.8 must not be asked about.
    for flag, guarded in [("", True), ("--no-guard", False), ("", True)]:
        assert "kernel-holds-device" in kernel.attempt(f"%tpu_setup --no-install {flag}").traceback
        assert kernel.value("os.environ['PJRT_DEVICE']") == "STANDIN"
        assert kernel.attempt("torch_xla.device()").ename == ("SetupError" if guarded else "RuntimeError")


def test_watching_does_not_deadlock_a_cell_that_starts_the_runtime_itself(kernel):
    """On torch_xla 2.8, which waits for the start while it holds the GIL. The TPU's plugin needs it too."""
    _, found = kernel.fail("""%%tpu_train --mode once --on-hang stop --hang-timeout 30
import dataclasses
from torch_xla.experimental import plugins
from tpu_magic.worker.core import current
from tpu_magic.worker.reporting import heartbeat
body = current()
body.job = dataclasses.replace(body.job, layout=dataclasses.replace(body.job.layout, device="tpu"))
class Slow(plugins.DevicePlugin):
    def library_path(self):
        looking = threading.Thread(target=heartbeat._Hbm().update)
        looking.start()
        looking.join()
        os._exit(7)  # there is no library to load
plugins.register_plugin("SLOW", Slow())
os.environ["PJRT_DEVICE"] = "SLOW"
torch_xla._XLAC._xla_get_devices()
""")
    assert "exited with code 7" in found.message
