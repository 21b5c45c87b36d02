"""Judges a running cell from its hosts' reports. This runs in the kernel, and is pure: it has no clock and does no I/O.

At each tick the `Monitor` gets a report, the time and any click. `snapshot_builder.py` adds the report to what is
known, with the help of `core_history.py`, `output.py`, `metrics.py` and `forecasts.py`, and builds a `Snapshot`. The
Monitor then returns a `Decision`, which says what to show and whether the cell ends. It asks these checks:

- `failures.py` words an exception or the death of a process.
- `hangs.py` decides whether the run is hung, and `collective_mismatch.py` finds the call at which the cores differ.
- `ram.py` stops a run before the system kills something.
- `replicas.py` fails a run whose cores train different models, or all train on the same batches.
- `warnings.py` notices a slow core, and a loss that is not finite.

A `FaultGuard` turns off a check that has a bug, so that the training goes on. Start with `Monitor.update` in
`monitor.py`.
"""
