"""Finds the required patches that do not apply to a stack's libraries."""

CELL = """%%tpu_train --out required
import importlib, importlib.util
from tpu_magic.patching import patches
installed = [p for p in list(patches.values()) if p.required_for and importlib.util.find_spec(p.library)]
for patch in installed:
    importlib.import_module(patch.module)
required = {f"{patch.module}:{patch.attribute}": patch.has_applied for patch in installed}
"""


def assert_all_required_patches_apply(kernel, attended=True):
    kernel.run(CELL, attended)
    required = kernel.value("required")
    assert [target for target, has_applied in required.items() if not has_applied] == []
    assert {"torch", "accelerate", "lightning"} <= {target.split(":")[0].split(".")[0] for target in required}
    assert kernel.warnings() == {}
