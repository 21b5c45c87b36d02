"""Sends the cores what a cell needs from the notebook. The kernel packs it, and each core loads it.

Start with `pack.py`, which sends the variables that the cell reads. `process_state.py` and `module_settings.py` send
the settings that no variable holds. `tracker_proxies.py` stands in for objects that must stay in the notebook.
"""
