"""Divides the host's CPUs among the cores."""

import os

import torch


def share_cpu_threads(cores: int) -> None:
    """Each core would otherwise take a pool for the whole machine. The user's own choice wins."""
    if cores > 1 and not os.environ.get("OMP_NUM_THREADS"):
        torch.set_num_threads(max(1, torch.get_num_threads() // cores))
