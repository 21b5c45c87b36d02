"""Turns reports into snapshots and decisions. Pure: no clock, no I/O. Start with `monitor.py`."""
