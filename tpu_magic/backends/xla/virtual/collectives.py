"""Replaces torch_xla's native collectives on virtual cores. They keep its signatures, since its Python calls them.

XLA's own would stay inside each process and give a local answer, so those without a version here raise.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tpu_magic.backends.xla.hooks import collectives
from tpu_magic.backends.xla.hooks.collectives import Executions
from tpu_magic.backends.xla.native import native
from tpu_magic.backends.xla.virtual.device import Operation, VirtualDevice
from tpu_magic.patching import Feature, substitute
from tpu_magic.worker.core import current, wait_for_ever

_NATIVE_PREFIXES = ("_xla_all_", "_xla_reduce_scatter", "_xla_collective_permute", "_xla_send", "_xla_recv")
# A library's kernels last only as long as the object.
_libraries: list[Any] = []

Groups = Sequence[Sequence[int]] | None


def install() -> None:
    for name in filter(lambda name: name.startswith(_NATIVE_PREFIXES), dir(native)):
        own = _NATIVE.get(short := name.removeprefix("_xla_"), _unsupported(short))
        substitute(f"torch_xla:_XLAC.{name}", lambda _, own=own: torch.compiler.disable(own), Feature.TRAINING)  # type: ignore[misc]
    _libraries.append(torch.library.Library("_c10d_functional", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing a kernel
        for name, kernel in _FUNCTIONAL.items():
            # torch.compile would take an eager result for a constant.
            _libraries[-1].impl(name, kernel if Executions.are_lazy else _unsupported(f"The functional {name}"), "XLA")
    implementations = collectives.implementations
    implementations["xla_rendezvous"] = torch.compiler.disable(_rendezvous)
    if not Executions.are_lazy:
        implementations["all_reduce"] = torch.compiler.disable(_without_the_functional(implementations["all_reduce"]))


def _without_the_functional(all_reduce: Callable[..., Any]) -> Callable[..., Any]:
    def unpinned(reduce_type: str, inputs: Any, scale: float = 1.0, groups: Groups = None, *_: Any, **__: Any) -> Any:
        return all_reduce(reduce_type, inputs, scale, groups, pin_layout=False)

    return unpinned


def _unsupported(name: str) -> Callable[..., None]:
    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"{name} is not available on virtual cores. Use xm.all_reduce, all_gather, reduce_scatter, "
            "all_to_all or collective_permute, or run on a TPU."
        )

    return refuse


def _run(kind: str, tensors: Sequence[Any], groups: Groups, shards: int | None = None, **how: Any) -> list[Any]:
    core = current()
    members = next((tuple(group) for group in groups or [range(core.world_size)] if core.rank in group), None)
    if members is None:
        raise ValueError(f"core {core.rank} is in none of the groups {groups}")
    if not all(0 <= rank < core.world_size for rank in members) or len(set(members)) < len(members):
        raise ValueError(f"{kind}: {list(members)} are not distinct ranks below {core.world_size}")
    if shards not in (None, len(members)):
        raise ValueError(f"{kind} cannot make {shards} shards for {len(members)} cores")
    operation = Operation(kind, members, members.index(core.rank), **how)
    return core.lasting_state(VirtualDevice).run(operation, list(tensors))


def _replace(targets: Sequence[Any], results: list[Any], token: Any = None) -> Any:
    """Puts the results into the targets as torch_xla does: whatever shape a target had, and unseen by autograd."""
    for target, result in zip(targets, results, strict=True):
        if (target.shape, target.dtype) == (result.shape, result.dtype):
            target.data.copy_(result)
        else:
            native._replace_xla_tensor(target, result)
    return token


def _all_reduce(reduction: str, tensors: Sequence[Any], scale: float = 1, groups: Groups = None, *_: Any) -> list[Any]:
    return _run("all_reduce", tensors, groups, reduction=reduction, scale=scale)


def _all_gather(tensors: Sequence[Any], dim: int, shards: int, groups: Groups = None, *_: Any) -> list[Any]:
    return _run("all_gather", tensors, groups, shards, join=dim)


def _reduce_scatter(
    reduction: str, tensors: Sequence[Any], scale: float, dim: int, shards: int, groups: Groups = None, *_: Any
) -> list[Any]:
    return _run("reduce_scatter", tensors, groups, shards, reduction=reduction, scale=scale, split=dim)


def _all_to_all(tensor: Any, split: int, join: int, shards: int | None, groups: Groups = None, *_: Any) -> Any:
    return _run("all_to_all", [tensor], groups, shards, split=split, join=join)[0]


def _permute(tensor: Any, pairs: Sequence[Sequence[int]]) -> Any:
    rank, members = current().rank, sorted({rank for pair in pairs for rank in pair})
    source = next((members.index(source) for source, target in pairs if target == rank), None)
    return _run("collective_permute", [tensor], [members, [rank]], source=source)[0]


def _rendezvous(payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None) -> list[bytes]:
    """Swaps the cores' payloads. torch_xla's version would work too, but compiles for each length of payload."""
    core = current()
    assert core.exchange
    if ordinals and len(ordinals) != core.world_size:
        raise ValueError("a rendezvous must include all cores")
    if not isinstance(payload, bytes):
        raise TypeError(f"the payload of a rendezvous must be bytes, not {type(payload).__name__}")
    core.runtime.sync()
    core.lasting_state(VirtualDevice).drain()
    offers = core.exchange.swap(core.place, range(core.world_size), ("rendezvous", core.rank, payload))
    if any(offer[0] != "rendezvous" for offer in offers):
        wait_for_ever()
    return [offer[2] for offer in sorted(offers)]


def _all_to_all_single(tensor: Any, output_sizes: list[int], input_sizes: list[int], _: str) -> Any:
    if len({*output_sizes, *input_sizes}) > 1:
        raise ValueError("XLA's all_to_all_single takes only splits of equal size")
    return _all_to_all(tensor, 0, 0, None)


# Each passes torch_xla's token through: the one that orders virtual collectives is a tensor.
_NATIVE: dict[str, Callable[..., Any]] = {
    "all_reduce": lambda reduction, tensor, *rest: _all_reduce(reduction, [tensor], *rest)[0],
    "all_reduce_inplace": lambda reduction, tensors, *rest: _replace(tensors, _all_reduce(reduction, tensors, *rest)),
    "all_gather": lambda tensor, *rest: _all_gather([tensor], *rest)[0],
    "all_gather_out": lambda output, tensor, token, *rest: _replace([output], _all_gather([tensor], *rest), token),
    "all_gather_coalesced": lambda tensors, token, *rest: [*_all_gather(tensors, *rest), token],
    "all_gather_coalesced_out": lambda outputs, tensors, token, *rest: _replace(
        outputs, _all_gather(tensors, *rest), token
    ),
    "reduce_scatter": lambda reduction, tensor, token, *rest: (*_reduce_scatter(reduction, [tensor], *rest), token),
    "reduce_scatter_out": lambda reduction, output, tensor, token, *rest: _replace(
        [output], _reduce_scatter(reduction, [tensor], *rest), token
    ),
    "reduce_scatter_coalesced": lambda reduction, tensors, token, *rest: [
        *_reduce_scatter(reduction, tensors, *rest),
        token,
    ],
    "reduce_scatter_coalesced_out": lambda reduction, outputs, tensors, token, *rest: _replace(
        outputs, _reduce_scatter(reduction, tensors, *rest), token
    ),
    "all_to_all": lambda tensor, token, *rest: (_all_to_all(tensor, *rest), token),
    "collective_permute": lambda tensor, token, pairs: (_permute(tensor, pairs), token),
}
# What torch.compile makes of collectives. torch_xla's own ignore the group too.
_FUNCTIONAL: dict[str, Callable[..., Any]] = {
    "all_reduce": lambda tensor, reduction, _: _all_reduce(reduction, [tensor])[0],
    "all_gather_into_tensor": lambda tensor, shards, _: _all_gather([tensor], 0, shards)[0],
    "reduce_scatter_tensor": lambda tensor, reduction, shards, _: _reduce_scatter(reduction, [tensor], 1, 0, shards)[0],
    "all_to_all_single": _all_to_all_single,
}
