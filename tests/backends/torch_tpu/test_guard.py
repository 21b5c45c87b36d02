"""A kernel beside the real TorchTPU, which takes XLA's CPU plug-in for a chip."""

import pytest
from harness import HAS_TORCH_TPU, SESSION

pytestmark = pytest.mark.skipif(not HAS_TORCH_TPU, reason="needs `make test-torch-tpu`")
GUARD = f"{SESSION}.profiles['torch_tpu'].guard"
WITH_A_CHIP = """
import os, sys, wrapt
def find_a_chip(hardware):
    hardware._scan_pci_tpus = lambda: (1, {1: "1,1,1"})
wrapt.register_post_import_hook(find_a_chip, "torch_tpu._internal.utils.hardware")
def has_started():
    native = sys.modules.get("torch_tpu._internal.device._device_ops_backend")
    return bool(native and native._is_initialized())
"""
ON_THE_CPU = """
torch.manual_seed(1)
model = torch.nn.Linear(2, 1)
for x in torch.utils.data.DataLoader(torch.ones(4, 2), pin_memory=True):
    model(x).sum().backward()
torch.optim.AdamW(model.parameters()).step()
"""


@pytest.mark.parametrize("order", ["{arm}\nimport torch", "import torch\n{arm}", "{arm}\nimport torch, torch_tpu"])
def test_work_on_the_cpu_leaves_the_chips_alone_and_the_device_is_refused(new_kernel, plugin, order):
    kernel = new_kernel(TPU_LIBRARY_PATH=plugin)
    kernel.run(WITH_A_CHIP + order.format(arm=f"{GUARD}.arm()") + ON_THE_CPU)
    is_loaded = kernel.value("hasattr(torch, 'tpu')")
    assert is_loaded != (order == "{arm}\nimport torch")
    for line in ("model.to('tpu')", "x.to('tpu:0')", *["torch.ones(1, device='tpu')"] * is_loaded):
        assert "put `%%tpu_train` at the top" in kernel.attempt(line).traceback
    assert kernel.value("has_started(), os.environ.get('TORCH_DEVICE_BACKEND_AUTOLOAD', '1')") == (False, "1")
    assert kernel.value(f"{GUARD}.disarm()") is False


@pytest.mark.parametrize("order", ["{arm}\nimport torch", "import torch\n{arm}"])
def test_without_the_guard_the_kernel_has_the_device(new_kernel, plugin, order):
    kernel = new_kernel(TPU_LIBRARY_PATH=plugin)
    kernel.run(WITH_A_CHIP + order.format(arm=f"{GUARD}.arm()") + f"\nassert {GUARD}.disarm()")
    kernel.run("x = torch.ones(2).to('tpu').requires_grad_()\n(x * 3).sum().backward()")
    assert kernel.value("x.grad.tolist(), has_started()") == ([3, 3], True)


def test_under_an_unknown_torch_nothing_is_written_into_its_memory(new_kernel, plugin):
    kernel = new_kernel(TPU_LIBRARY_PATH=plugin)
    kernel.run(f"{WITH_A_CHIP}\nimport torch\ntorch.__version__ = '2.16.0'\n{GUARD}.arm()")
    refusal = kernel.attempt(ON_THE_CPU).traceback
    assert "untested-version" in refusal and "%tpu_reset --kernel" in refusal and kernel.value("has_started()") is False
