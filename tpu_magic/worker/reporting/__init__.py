"""Tells the kernel what a core is doing, with no change to the user's code.

This runs on the cores and in the job process.

Numbers that change at every step go into the counters, and anything else is sent as an event. Hooks on the training
thread do as little as they can, and the heartbeat threads do the slow work.

- `step_hooks.py` counts steps and batches, and `heartbeat.py` has the threads. Start with these two.
- `metrics.py` collects the values to plot, `loop_progress.py` reads the user's loops, and `stacks.py` reads stacks.
- `output.py` and `matplotlib_backend.py` pass on prints, progress bars and figures.
- `exceptions.py` reports a failure, and `adaptations.py` what was changed in code for a GPU.
- `secrets.py` finds secrets to mask, and `platform_secrets.py` asks the kernel for Colab's and Kaggle's.
- `tracker_calls.py` forwards calls to the notebook's trackers and Optuna trials.
"""
