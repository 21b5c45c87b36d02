"""Notebooks as files: checking, migrating and writing reports, through nbformat."""
