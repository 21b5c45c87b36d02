"""Makes XLA's operators compute what PyTorch's compute, and refuse what they refuse. This runs on the cores.

- `repairs.py` has the table of operators that fail on XLA, or give other numbers there. Start here.
- `packed_sequences.py` has the longest of those repairs, for recurrent layers.
- `range_checks.py` finds a label or an index that is out of range, without a sync in each step.

`benchmarks/conformance.py` finds the operators that need a repair, and docs/internals/repairs.md lists them.
"""
