"""Turning the workers' counters into snapshots, and snapshots into verdicts."""
