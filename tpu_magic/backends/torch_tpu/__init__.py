"""Runs cells on TorchTPU (torch_tpu), which has one process a device, eager operations and torch.distributed.

The kernel uses `profile.py`, with `packages.py`, `environment.py` and `guard.py`. The launcher loads `runtime.py`,
which installs the patches. The job process forks one rank for each core (`spawn.py`). Each rank sets its variables,
starts its device (`device.py`) and joins the process group (`distributed/`) before the cell begins. `hooks.py` and
`compiles.py` then report its steps, waits and compiles. `norms.py` corrects an operator, and `frameworks.py` refuses
the frameworks that would train wrongly.

Neither the launcher nor a job process that forks ranks may ask TorchTPU's runtime anything. It reads `WORLD_SIZE` and
the like once, and the ranks would inherit a world of one.

Virtual cores compute on plain CPU tensors, or on XLA's CPU plug-in if that is installed, and communicate over gloo.

Start with `runtime.py` and `spawn.py`.
"""
