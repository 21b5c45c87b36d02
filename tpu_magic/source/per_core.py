"""Tells whether code speaks of cores, which makes `--mode auto` run it on each of them."""

import ast
import re
from collections.abc import Iterable

_COLLECTIVES = (
    "all_reduce|all_gather|reduce_scatter|all_to_all|collective_|mesh_reduce|rendezvous|reduce_gradients"
    "|optimizer_step|broadcast_master_param|do_on_ordinals|send$|recv$"
)
# By the full name of what is imported.
_PER_CORE = re.compile(
    r"tpu_magic[\w.]*\.tpu\.(rank|world_size|is_master|gather)\b"
    rf"|torch_xla[\w.]*\.({_COLLECTIVES}|\w*ordinal|\w*world_size|(process|global_device|local_process)_(count|index))"
    r"|torch_xla\.distributed\.(fsdp|zero_redundancy_optimizer|xla_backend)\.?\w"
    r"|torch\.ops\._?c10d"
    r"|torch\.distributed\.(?!is_available$|is_initialized$)\w"
    r"|torch[\w.]*\.(DistributedDataParallel|DistributedSampler|SyncBatchNorm)\b"
    r"|(transformers|trl|sentence_transformers)[\w.]*\.\w*(Trainer|TrainingArguments)\b"
    r"|accelerate[\w.]*\.(Accelerator|PartialState)\b"
)
_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE")
_RANK = re.compile(r"rank|ordinal")


def names_cores(names: Iterable[str]) -> bool:
    return any(map(_PER_CORE.match, names))


def reads_a_ranks_variable(node: ast.AST) -> bool:
    """Says whether the node reads a per-rank environment variable, as in `os.environ["RANK"]`."""
    match node:
        case ast.Subscript(value=ast.Attribute(attr="environ"), slice=ast.Constant(name)):
            return name in _VARIABLES
        case ast.Call(args=[ast.Constant(name), *_], func=ast.Attribute(attr="getenv" | "get") as function):
            return name in _VARIABLES and "env" in ast.unparse(function)
    return False


def slices_by_rank(node: ast.AST) -> bool:
    """Says whether the node is like `batch[rank::world_size]` or `batch.chunk(8)[rank]`, and unlike `batch[:, 1:]`."""
    match node:
        case ast.Subscript(slice=ast.Slice(step=ast.Name() | ast.Attribute() | ast.Call())):
            return True
        case ast.Subscript(slice=index):
            return _RANK.search(ast.unparse(index)) is not None
        case ast.Call(func=ast.Attribute(attr="chunk" | "tensor_split" | "narrow")):
            return True
    return False
