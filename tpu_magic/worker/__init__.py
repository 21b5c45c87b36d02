"""Runs the user's code. This package runs in the launcher, the job process and the cores; the kernel imports `api.py`.

The launcher (`launcher.py`, which has a diagram of the processes) imports torch once and forks a job process for each
job. That process (`job.py`) takes on the notebook's settings and starts the cores, or in the modes `once`, `spmd` and
`single` runs the cell itself. Each core (`core.py`) loads the inputs and runs the cell (`run_cell.py`), and core 0
sends the results (`results.py`). All the while, a core reports to the kernel through counters and events, and follows
its commands (`commands.py`). The package imports no backend: it is handed a `Runtime` (`runtime.py`).

- `api.py` is the `tpu` object. `training/` and `checkpointing/` do its work.
- `reporting/` tells the kernel of steps, output, values to plot and exceptions.
- `checks/` notices a training that runs, but is wrong or slow.
- `speed/` says why a loop compiles again, and pads batches for `--buckets`.
- `cuda/` makes code that was written for a GPU use the TPU.
- `estimate/` traces a cell without computing it, for `--estimate`.
- `torch_patching/` has the means by which these and the backends get in front of torch's functions.
- `user_spawn.py` serves a cell that calls `xmp.spawn` itself.
- `debugging/` runs the debugger on a core.
- `notebook_settings.py`, `temp_folder.py` and `process_exit.py` start a fork like the notebook and end it like Python.

Start with `launcher.py`, then read `job.py`, `core.py` and `run_cell.py`.
"""
