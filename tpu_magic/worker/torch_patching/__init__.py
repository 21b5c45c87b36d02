"""Provides three ways to get in front of torch where `patching.wrap` is not enough. This runs in the workers.

- `builtin_functions.py` wraps a function that torch has written in C++, such as `torch.ones`.
- `operators.py` overrides an operator in the dispatcher, for the tensors of one device.
- `function_modes.py` switches on and off a mode, which sees every call of torch.
"""
