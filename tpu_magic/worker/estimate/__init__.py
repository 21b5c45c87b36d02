"""Traces a cell's first step without computing it, for `--estimate`. This runs in a job of its own launcher.

The cell runs once, as in mode single, and the TPU is torch's meta device, whose tensors have shapes and no values. No
backend is needed. `run/estimate/` turns what is found here into a verdict.

- `tracer.py` follows the calls, backward passes and steps, and says when it has seen enough. Start here.
- `operations.py` sees every operation, and counts its FLOPs. `memory.py` notes which tensors are alive, and `values.py`
  answers where the code reads one. `autocast.py` casts as XLA would.
- `variants.py` traces the model again, with autocast and with gradient checkpointing.
- `batches.py` looks through a loader, to count its shapes and to trace its largest batch.
- `runtime.py` and `libraries.py` stand in for the TPU before our own code and before other libraries.
- `scratch_files.py` and `guards.py` keep the user's files as they are.
"""
