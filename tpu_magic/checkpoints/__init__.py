"""Defines what a checkpoint holds, and how its files are written and read. docs/formats.md describes the format.

The cores use this package through `worker/checkpointing/`, and the kernel reads checkpoints with it too. A checkpoint
holds only tensors and plain data, so that opening one runs no code.

- `files.py` names, writes and removes the files, and `superseded.py` those that other runs have left.
- `state.py` converts models and optimizers, `shard_files.py` stores sharded ones, and `secret_texts.py` masks secrets.
- `reading.py` opens our checkpoints, and `without_code.py` those of other libraries.
- `loop/` finds, saves and restores whatever else a training loop has changed.
- `comparison.py` and `settings.py` tell whether a resume goes on with the same training.

Start with `files.py`, `state.py` and `reading.py`.
"""
