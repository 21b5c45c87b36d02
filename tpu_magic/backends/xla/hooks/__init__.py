"""Watches a core's training under torch_xla, with no change to the user's code.

The launcher installs these hooks, and they run on the cores. Steps come from the optimizer hook. `sync_and_read.py`
follows the places where a graph is launched, `collectives.py` logs the collectives that those graphs run, and
`device_loaders.py` counts the batches. `slow_code_warnings.py` turns what they see into advice.

Start with `install.py`.
"""
