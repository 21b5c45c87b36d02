"""Manages, in the kernel, the cores that `--keep` leaves alive between cells.

`cores.py` decides whether a cell may run on them, notices their death, and ends them. `sync.py` updates the kernel's
knowledge of their variables before and after each cell. `transfer/kept/__init__.py` explains how that works.

Start with `KeptCoresManager.admit` in `cores.py`.
"""
