"""Keeps a TorchTPU that has been loaded into the kernel from taking the chips. Both backends meet one."""

import contextlib
import ctypes
import sys
from typing import Any, NoReturn

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.errors import SetupError
from tpu_magic.install.plan import release
from tpu_magic.patching import OPTIONAL, wrap

_DEVICE_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"
# The releases of torch whose table we know. A write into another one's could crash the kernel.
_OLDEST_KNOWN, _NEWEST_KNOWN = (2, 11, 0), (2, 15, 0)


def _refuse_backward(*_: Any, **__: Any) -> NoReturn:
    message = (
        f"This kernel has loaded torch_tpu under torch {sys.modules['torch'].__version__}, where tpu_magic cannot "
        "switch it off. A backward pass here, even on the CPU, would take the TPU until a restart."
    )
    fix = "run `%tpu_reset --kernel`, which keeps your variables, and then `%tpu_setup` before you import torch."
    raise SetupError(finding("untested-version", message, fix=fix))


def switch_off_torch_tpu() -> contextlib.ExitStack:
    """Hides a loaded TorchTPU from torch. Closing the returned stack switches it on again."""
    undo, torch = contextlib.ExitStack(), sys.modules.get("torch")
    if torch is None or not hasattr(torch, "tpu"):
        return undo
    # Seeding, fork_rng and a DataLoader's pin_memory all ask these before they start the runtime.
    undo.callback(wrap("torch:tpu.is_available", lambda _: False, OPTIONAL))
    undo.callback(wrap("torch:tpu.device_count", lambda _: 0, OPTIONAL))
    if not _OLDEST_KNOWN <= release(torch.__version__) <= _NEWEST_KNOWN or "dev" in torch.__version__:
        undo.callback(wrap("torch.autograd:_engine_run_backward", _refuse_backward, OPTIONAL))
        return undo
    # Even for a backward pass on the CPU, autograd has each registered backend count its devices. That starts
    # the runtime from C++, and torch has no call that takes a backend out of the table.
    slot = torch._C._autograd.DeviceType.PrivateUse1.value
    table = (ctypes.c_void_p * (slot + 1)).in_dll(ctypes.CDLL("libc10.so"), _DEVICE_GUARDS)
    undo.callback(table.__setitem__, slot, table[slot])
    table[slot] = None
    return undo
