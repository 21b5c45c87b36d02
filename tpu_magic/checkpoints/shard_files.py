"""The sharded part of a checkpoint, which each core writes and reads itself with torch.distributed.checkpoint."""

import warnings
import zlib
from pathlib import Path
from typing import Any

import torch

from tpu_magic.checkpoints import state
from tpu_magic.checkpoints.files import shards_of

_SHARD = "__shard__"


def _folder(path: Path, rank: int) -> Path:
    return shards_of(path) / f"core-{rank}"


def _checksum(path: Path) -> int:
    value = 0
    with open(path, "rb") as file:
        while block := file.read(2**24):
            value = zlib.crc32(block, value)
    return value


def _call(name: str, tensors: dict[str, Any], **settings: Any) -> None:
    import torch.distributed.checkpoint as dcp

    # In torch 2.6, only the older functions can leave the process group alone.
    action = getattr(dcp, f"{name}_state_dict" if torch.__version__ < "2.7" else name)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it works in one process, as asked
            action(tensors, no_dist=True, **settings)
    except dcp.CheckpointException as failure:  # no Exception, so it would get past every handler
        raise next(iter(failure.failures.values()))[0] from None


def save(path: Path, rank: int, states: dict[str, Any], planner: Any) -> dict[str, Any]:
    """Returns what the checkpoint's main file keeps of it: all but the tensors, and the files' checksums."""
    import torch.distributed.checkpoint as dcp

    tensors: dict[str, Any] = {}

    def set_aside(tensor: Any) -> dict[str, str]:
        tensors[key := str(len(tensors))] = tensor.detach()
        return {_SHARD: key}

    outline = {name: state.storable(value, name, set_aside) for name, value in states.items()}
    folder = _folder(path, rank)
    # Some mounts refuse fsync, and the checksums tell if a file did not reach the disk.
    _call("save", tensors, storage_writer=dcp.FileSystemWriter(folder, sync_files=False), planner=planner)
    return {"shards": outline, "files": {file.name: _checksum(file) for file in folder.iterdir()}}


def is_whole(path: Path, rank: int, core: dict[str, Any]) -> bool:
    try:
        return all(_checksum(_folder(path, rank) / name) == value for name, value in core.get("files", {}).items())
    except FileNotFoundError:
        return False


def load(path: Path, rank: int, core: dict[str, Any]) -> dict[str, Any]:
    import torch.distributed.checkpoint as dcp

    reader = dcp.FileSystemReader(_folder(path, rank))
    described = reader.read_metadata().state_dict_metadata
    tensors = {key: torch.empty(item.size, dtype=item.properties.dtype) for key, item in described.items()}
    _call("load", tensors, storage_reader=reader)

    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            if _SHARD in value:
                return tensors[value[_SHARD]]
            for key, item in value.items():
                value[key] = filled(item)
        return type(value)(map(filled, value)) if type(value) in (list, tuple) else value

    return dict(filled(core["shards"]))
