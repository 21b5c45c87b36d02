"""Writes and reads what a run leaves on disk. This runs in the kernel, or in the `tpu-magic` command.

Each run has a folder with `run.json`, its logs and its results; docs/formats.md has the format. The kernel writes the
record while the run goes on, with secrets masked, so that a later kernel can say how far a killed run got.

- `writer.py` writes `run.json`, and `logs.py` the logs.
- `store.py` reads one record back, and `index.py` finds, picks and compares records.
- `results.py` loads the results that a core has written, and puts them into the notebook.
- `pruning.py` removes what old runs have left, and `disk_use.py` says what takes the room.

Start with `Record` in `store.py`, and then read `writer.py`.
"""
