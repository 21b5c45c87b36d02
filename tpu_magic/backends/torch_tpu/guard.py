"""Keeps the kernel from taking the chips: `import torch` does not load TorchTPU, and a loaded one is switched off."""

import contextlib
import os
import sys
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

import wrapt

from tpu_magic.backends.profile import refuse_the_chips
from tpu_magic.backends.torch_tpu.environment import AUTOLOAD
from tpu_magic.backends.unload_torch_tpu import switch_off_torch_tpu
from tpu_magic.patching import OPTIONAL, wrap


def _would_crash() -> bool:
    has_libtpu = PathFinder.find_spec("libtpu") or os.environ.get("TPU_LIBRARY_PATH")
    return bool(PathFinder.find_spec("torch_tpu")) and not has_libtpu


class TorchTpuGuard:
    """Implements `Guard` for TorchTPU."""

    def __init__(self) -> None:
        self._armed = self._is_watching = self._has_withheld = False
        self._undo, self._importing = contextlib.ExitStack(), contextlib.ExitStack()
        # Autograd counts the devices once, and has then found none.
        self._has_run_backward = False

    def prevent_the_crash_without_libtpu(self) -> None:
        if not self._is_watching and "torch" not in sys.modules:
            # One of the first modules that torch imports. It loads its backends last.
            wrapt.register_post_import_hook(self._withhold, "torch._utils")
            wrapt.register_post_import_hook(lambda _: self._importing.close(), "torch")
        self._is_watching = True

    def _withhold(self, _: Any) -> None:
        """Turns off the loading of TorchTPU, only during `import torch`, or `!python train.py` would inherit that."""
        if os.environ.get(AUTOLOAD, "1") != "1" or not (self._armed or _would_crash()):
            return
        self._has_withheld, os.environ[AUTOLOAD] = not _would_crash(), "0"
        self._importing.callback(os.environ.pop, AUTOLOAD, None)

    def arm(self) -> None:
        if not self._armed:
            self._armed = True
            self.prevent_the_crash_without_libtpu()
            wrapt.register_post_import_hook(self._patch_torch, "torch")
            wrapt.register_post_import_hook(self._switch_off, "torch_tpu")

    def disarm(self) -> bool:
        """Removes the guard. Returns False if it has to stay, because the kernel could no longer use the device."""
        if self._armed and self._has_run_backward:
            return False
        self._undo.close()
        has_withheld, self._armed, self._has_withheld = self._has_withheld, False, False
        if has_withheld:
            sys.modules["torch"]._import_device_backends()
        return True

    def _patch_torch(self, _: Any) -> None:
        if self._armed:
            self._undo.callback(wrap("torch.autograd:_engine_run_backward", self._note_backward, OPTIONAL))
            # torch's own error would only say that it knows no such device.
            for name in ("Tensor.to", "nn.Module.to"):
                self._undo.callback(wrap(f"torch:{name}", _unless_to_the_device, OPTIONAL))

    def _note_backward(self, backward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._has_run_backward = True
        return backward(*args, **kwargs)

    def _switch_off(self, _: Any) -> None:
        if not self._armed or not hasattr(sys.modules.get("torch"), "tpu"):
            return
        if not sys.modules["torch_tpu._internal.device._device_ops_backend"]._is_initialized():
            self._undo.enter_context(switch_off_torch_tpu())
            # torch calls it before the first use of the device.
            self._undo.callback(wrap("torch:tpu._lazy_init", refuse_the_chips, OPTIONAL))


def _unless_to_the_device(move: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(value, str) and value.partition(":")[0] == "tpu" for value in (*args, kwargs.get("device"))):
        refuse_the_chips()
    return move(*args, **kwargs)
