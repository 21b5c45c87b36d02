"""Tells our unpicklers where the modules are that stored results and saved variables name.

A stored pickle names each function and class by its module. When you move one that a release has stored, add its old
module here. `tests/promises/` has samples of every release.
"""

_MOVED = {
    "tpu_magic.run.outcome": "tpu_magic.protocol.outcome",
    "tpu_magic.transfer.patches": "tpu_magic.transfer.to_notebook.update_in_place",
    "tpu_magic.transfer.remote": "tpu_magic.transfer.to_cores.tracker_proxies",
    "tpu_magic.transfer.result_loader": "tpu_magic.transfer.to_notebook.load",
    "tpu_magic.transfer.results": "tpu_magic.transfer.cpu_pickling",
    "tpu_magic.transfer.store": "tpu_magic.transfer.to_notebook.manifest",
}


def current_name(module: str) -> str:
    return _MOVED.get(module, module)
