"""Holds the rules for the errors of torch_xla, PJRT, TorchTPU and the frameworks, grouped by what the user must do.

Each module has one list, `RULES`, and no logic. This file puts the lists in the order in which `rules.py` tries them.
"""

from tpu_magic.diagnosis.families import (
    aftermath,
    device,
    frameworks,
    gpu,
    install,
    launch,
    limitations,
    memory,
    mistakes,
    start,
    statuses,
)

# Causes come before their effects, and words before a bare status. The first rule that matches wins.
RULES = [
    rule
    for family in (memory, gpu, frameworks, launch, install, start, limitations, mistakes, device, statuses, aftermath)
    for rule in family.RULES
]
