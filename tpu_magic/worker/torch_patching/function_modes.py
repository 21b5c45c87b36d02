"""Switches our `TorchFunctionMode`s on and off at any moment, since each costs some microseconds for every call.

They go to the bottom of the thread's stack of modes, so that the `with` blocks of other code still end their own.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext


def switch(mode: TorchFunctionMode, *, is_on: bool) -> bool:
    """Returns whether that has changed anything. A mode that is handling a call right now counts as off."""
    stack = [torch._C._get_function_stack_at(at) for at in range(torch._C._len_torch_function_stack())]
    if any(own is mode for own in stack) == is_on:
        return False
    for _ in stack:
        torch._C._pop_torch_function_stack()
    if is_on:
        # The default device's mode insists on being the lowest.
        stack.insert(int(bool(stack) and isinstance(stack[0], DeviceContext)), mode)
    for own in stack:
        if is_on or own is not mode:
            torch._C._push_on_torch_function_stack(own)
    return True
