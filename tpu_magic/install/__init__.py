"""Finds out which packages are installed, and changes them safely. This runs in the kernel, or in a host agent.

`inspection.py` reads the environment into an `Installed`. From that a backend, which knows which packages belong
together, makes a `Plan` (`plan.py`). `installer.py` downloads everything before it changes anything, and `indexes.py`
names the extra sources. `keep_imported_torch.py` lets the kernel go on with a torch that has been replaced.
`preload.py` says which libraries the launcher may import ahead of time.

Start with `plan.py`, and then read `apply_plan` in `installer.py`.
"""
