"""Sets up torch.distributed for TorchTPU's ranks, and watches it. This runs on the cores.

- `process_group.py` makes the default group before the cell begins. Start here.
- `collectives.py` enters each collective in the core's log, and `ddp.py` those that DDP makes from C++.
"""
