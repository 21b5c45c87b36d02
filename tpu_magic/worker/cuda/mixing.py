"""Moves a tensor from the host when an operation combines it with one on the device.

On a GPU that is an error, so in code that ran on one it only happens to what an earlier cell, or a file, would have put
on the GPU. Such data stays on the host until it is used, since each slice on the device would need a new program.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from types import MethodWrapperType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tpu_magic.patching import unpatched
from tpu_magic.worker.core import Core
from tpu_magic.worker.torch_patching.function_modes import switch
from tpu_magic.worker.training.placement import move_tensor_in_place, tensors_in

# These take tensors on two devices anywhere.
_BETWEEN_DEVICES = frozenset(
    "to copy_ type_as view_as expand_as reshape_as new_tensor is_set_to is_same_size module_load backward __deepcopy__ "
    "_has_compatible_shallow_copy_type _parse_to".split()
)
# These take indexes or lengths from the host.
_WITH_HOST_INTEGERS = frozenset(
    "__getitem__ __setitem__ index_put index_put_ tensor_split ctc_loss _pack_padded_sequence _pad_packed_sequence "
    "lstm gru rnn_tanh rnn_relu".split()
)
# These update their statistics in place.
_WITH_BUFFERS = ("batch_norm", "instance_norm")
_IN_PLACE = frozenset(f"__i{name}__" for name in "add sub mul truediv floordiv mod pow and or xor".split())
_TO_NUMPY = ("numpy", "__array__")


def _operands(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif type(value) in (list, tuple) and len(value) < 10_000:
            found += [part for part in value if isinstance(part, torch.Tensor)]
    return found


@contextlib.contextmanager
def mixing(core: Core, *, is_needed: bool) -> Iterator[None]:
    mode = core.state(Mixing)
    mode.is_needed = is_needed and core.runtime.device_type != "cpu"
    mode.resume()
    try:
        yield
    finally:
        mode.is_needed = False
        switch(mode, is_on=False)


class Mixing(TorchFunctionMode):
    """Brings the operands of each operation to one device, on the thread that has entered it."""

    def __init__(self, core: Core) -> None:
        super().__init__()
        self._runtime = core.runtime
        self.is_needed = self._has_met_the_device = False
        # The iterators of loaders whose first batch was made on the host alone.
        self._on_the_host: weakref.WeakSet[Any] = weakref.WeakSet()

    def resume(self) -> None:
        if self.is_needed:
            switch(self, is_on=True)

    def pause(self) -> None:
        """Spares code that mixes no devices this mode's cost, until `resume`."""
        if self.is_needed:
            switch(self, is_on=False)

    def fetch(self, fetch: Callable[[Any], Any], batches: Any) -> Any:
        """Fetches a loader's next batch. Most datasets never touch the device, and make many calls for each sample."""
        if self.is_needed and batches in self._on_the_host and switch(self, is_on=False):
            try:
                return fetch(batches)
            finally:
                self.resume()
        is_first, self._has_met_the_device = not batches._num_yielded, False
        batch = fetch(batches)
        if is_first and not self._has_met_the_device and all(tensor.is_cpu for tensor in tensors_in(batch)):
            self._on_the_host.add(batches)
        return batch

    def __torch_function__(self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if type(function) is MethodWrapperType:  # an attribute, such as `shape` or `grad`
            if function.__name__ == "__get__":
                return function(*args)
        # torch passes the function that it finds under the name, and our wrappers have run already.
        function, kwargs = unpatched(function), kwargs or {}
        if torch.compiler.is_compiling():
            return function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        if name in _TO_NUMPY and not args[0].is_cpu:
            args, self._has_met_the_device = (args[0].cpu(), *args[1:]), True
        elif name not in _BETWEEN_DEVICES and len(operands := _operands(args, kwargs)) > 1:
            on_the_host = [tensor for tensor in operands if tensor.is_cpu]
            self._has_met_the_device |= len(on_the_host) < len(operands)
            if 0 < len(on_the_host) < len(operands) and any(map(self._runtime.is_on_device, operands)):
                move = self._mover(name, operands[0])
                args, kwargs = _moved(args, move), dict(zip(kwargs, _moved(tuple(kwargs.values()), move), strict=True))
        return function(*args, **kwargs)

    def _mover(self, name: str, first: Any) -> Callable[[Any], Any]:
        is_in_place = name in _IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        if first.is_cpu and (is_in_place or name in ("__getitem__", "__setitem__")):
            return lambda tensor: tensor.cpu()  # other tensors may be views of the first
        device = self._runtime.device()

        def move(tensor: Any) -> Any:
            if not tensor.is_cpu or (name in _WITH_HOST_INTEGERS and not tensor.is_floating_point()):
                return tensor
            is_weight = tensor.is_leaf and (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))
            if is_weight or (name in _WITH_BUFFERS and tensor is not first) or (name == "__set__" and tensor is first):
                move_tensor_in_place(tensor, device)
                return tensor
            return tensor.to(device) if tensor.dim() or tensor.requires_grad else tensor

        return move


def _moved(values: Any, move: Callable[[Any], Any]) -> Any:
    return type(values)(
        move(value)
        if isinstance(value, torch.Tensor)
        else _moved(value, move)
        if type(value) in (list, tuple)
        else value
        for value in values
    )
