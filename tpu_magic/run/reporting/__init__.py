"""Passes what happens in a run on to the screen, the run's record and the trackers. This runs in the kernel.

Start with `presenter.py`, which gets each of the Monitor's decisions. `trackers.py` sends the metrics to TensorBoard or
wandb. `description.py` says for the record what the run started from, and `past_runs.py` reads the records back.
"""
