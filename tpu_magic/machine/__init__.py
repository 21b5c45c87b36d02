"""Reads this machine's state, and handles its files, signals and processes. Nothing here starts a runtime.

The kernel, the launcher, the workers and a pod's host agents all use these modules.

- `chips.py` finds the TPU on the PCI bus, `layout.py` chooses the cores, and `holders.py` says who has the chips open.
- `platform.py` recognises Kaggle and Colab. `memory.py` and `resource_limits.py` read the limits.
- `processes.py` finds and ends our processes, `files.py` writes files safely, and `interrupts.py` defers an Interrupt.

Start with `chips.py` and `layout.py`.
"""
