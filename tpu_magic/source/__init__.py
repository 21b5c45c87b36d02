"""Reads a cell's code without running it: the names that it needs, and what it calls."""
