"""Reads the user's code without running it.

The kernel and `tpu-magic check` use it, and so do the cores, for checkpoints.

- `cell.py` turns a cell's text into Python, or says why it cannot run.
- `names.py` finds the notebook variables that the cell reads, and that must therefore be sent to the cores.
- `usage.py` finds what it uses of libraries, which decides the mode. `calls.py` and `per_core.py` help with that.
- `devices.py` finds the variables that hold the notebook's choice of a device.
- `writes.py` finds the statements that change an object in place.
- `loop_code.py` reads the loop around a checkpoint.

Start with `analyse` in `names.py`, and `Usage.mode` in `usage.py`.
"""
