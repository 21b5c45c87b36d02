"""Knows what torch_xla has removed, and what stands in its place."""

from typing import NamedTuple

from tpu_magic.diagnosis.removed_names import REMOVED

_PJRT = "experimental.pjrt"
# Below `torch_xla.`; each takes the same arguments, or as a module has the same names.
_SUCCESSORS = {
    "core.xla_model.xrt_world_size": "runtime.world_size",
    "core.xla_model.get_ordinal": "runtime.global_ordinal",
    "runtime.xla_device": "core.xla_model.xla_device",
    "experimental.eager.compile": "compile",
    "experimental.xla_sharding": "distributed.spmd",
    "experimental.xla_sharded_tensor": "distributed.spmd",
    "experimental.tpu": "_internal.tpu",
    _PJRT: "runtime",
    f"{_PJRT}.broadcast_master_param": "core.xla_model.broadcast_master_param",
    f"{_PJRT}.rendezvous": "core.xla_model.xla_rendezvous",
    f"{_PJRT}.xla_device": "core.xla_model.xla_device",
    f"{_PJRT}.spawn": "distributed.xla_multiprocessing.spawn",
    f"{_PJRT}.device_attributes": "runtime.runtime_device_attributes",
    f"{_PJRT}.global_device_attributes": "runtime.global_runtime_device_attributes",
    **dict.fromkeys(f"{_PJRT}.{name}" for name in ("using_pjrt", "spawn_threads", "run_multiprocess")),
}
USUAL_ALIASES = {"torch_xla.runtime": "xr", "torch_xla.core.xla_model": "xm"}
_ADVICE = {
    "using_pjrt": "remove the call: PJRT is the only runtime.",
    "requires_pjrt": "remove it: PJRT is the only runtime.",
    "GradScaler": "remove it: bfloat16 needs no loss scaling.",
    "grad_scaler": "remove it: bfloat16 needs no loss scaling.",
    "nms": "use `torchvision.ops.nms`.",
    "gcsfs": "use fsspec, with the package gcsfs.",
    "xla_dist": "start the script on every host, with `gcloud compute tpus tpu-vm ssh --worker=all`.",
}


class Removal(NamedTuple):
    """Describes a removal.

    `name` is the part that is gone, and `successor` replaces the whole name that was looked up.
    """

    name: str
    release: str
    successor: str | None

    @property
    def fix(self) -> str:
        if self.successor:
            module, _, name = self.successor.rpartition(".")
            if alias := USUAL_ALIASES.get(module):
                return f"use `{alias}.{name}()`, after `import {module} as {alias}`."
            return f"use `{self.successor}`."
        return _ADVICE.get(
            self.name.rpartition(".")[2], f"do without it, or install a torch_xla before {self.release}."
        )


def removal_of(name: str) -> Removal | None:
    parts = name.split(".")[:8]
    prefixes = [".".join(parts[:count]) for count in range(len(parts), 1, -1)] if parts[0] == "torch_xla" else []
    if not (gone := next(filter(REMOVED.__contains__, prefixes), None)):
        return None
    known = next((prefix for prefix in prefixes if prefix.removeprefix("torch_xla.") in _SUCCESSORS), "")
    successor = _SUCCESSORS.get(known.removeprefix("torch_xla."))
    what = known if known and not successor else gone
    return Removal(what, REMOVED[gone], successor and f"torch_xla.{successor}{name[len(known) :]}")
