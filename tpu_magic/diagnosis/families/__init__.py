"""The errors that torch_xla, PJRT, TorchTPU and the frameworks raise, grouped by what the user must do."""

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
