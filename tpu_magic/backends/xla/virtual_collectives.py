"""Collectives between virtual cores, computed on the host. The signatures are torch_xla's.

XLA's own would stay inside each process and give a local answer, so those without a version here raise.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tpu_magic.backends.xla import hooks
from tpu_magic.backends.xla.native import native
from tpu_magic.patching import wrap
from tpu_magic.worker.seat import current, wait_for_ever

_REDUCTIONS = {
    "sum": torch.add,
    "mul": torch.mul,
    "min": torch.minimum,
    "max": torch.maximum,
    "and": torch.bitwise_and,
    "or": torch.bitwise_or,
}
_NATIVE_PREFIXES = ("_xla_all_", "_xla_reduce_scatter", "_xla_collective_permute", "_xla_send", "_xla_recv")
_FUNCTIONAL = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single")
# A library's kernels last only as long as the object.
_libraries: list[Any] = []

Groups = Sequence[Sequence[int]] | None


def install() -> None:
    for collective in (all_reduce, all_gather, reduce_scatter, all_to_all, collective_permute, xla_rendezvous):
        hooks.implementations[collective.__name__] = torch.compiler.disable(collective)
    for name in dir(native):
        if name.startswith(_NATIVE_PREFIXES):
            wrap(f"torch_xla:_XLAC.{name}", _unsupported(name.removeprefix("_xla_")))
    _libraries.append(torch.library.Library("_c10d_functional", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing a kernel
        for name in _FUNCTIONAL:
            _libraries[-1].impl(name, _unsupported(f"The functional {name}"), "XLA")


def _unsupported(name: str) -> Callable[..., None]:
    def refuse(*_: Any, **__: Any) -> None:
        raise NotImplementedError(
            f"{name} is not available on virtual cores. Use xm.all_reduce, all_gather, reduce_scatter, "
            "all_to_all or collective_permute, or run on a TPU."
        )

    return refuse


def _swap(call: str, value: Any, members: Sequence[int]) -> list[Any]:
    seat = current()
    assert seat.exchange
    offers = seat.exchange.swap(seat.index, members, (call, seat.rank, value))
    if any(offer[0] != call for offer in offers):
        # A TPU would hang. The ledger has only an outline of the call, so give the watchdog all of it.
        seat.record_collective(call, ())
        wait_for_ever()
    return [offer[2] for offer in offers]


def _members(groups: Groups) -> Sequence[int]:
    seat = current()
    if not groups:
        return range(seat.world_size)
    for group in groups:
        if seat.rank in group:
            return group
    raise ValueError(f"core {seat.rank} is in none of the groups {groups}")


def _collective(call: str, inputs: Any, groups: Groups, combine: Callable[[list[Any], int], Any]) -> list[Any]:
    """For each input, `combine` gets every member's copy of it and this core's place among them."""
    tensors = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
    if not all(getattr(tensor, "is_xla", False) for tensor in tensors):
        raise RuntimeError(f"{call}: every input must be an XLA tensor. Move it with .to(tpu.device).")
    members = _members(groups)
    if tensors:
        current().runtime.flush(tensors[0].device)  # a .cpu() for each tensor would compile a graph for each
    local = [tensor.detach() for tensor in native._xla_get_cpu_tensors(tensors)] if tensors else []
    shapes = ", ".join(f"{str(t.dtype).removeprefix('torch.')} {list(t.shape)}" for t in local)
    # As bytes: NumPy has no bfloat16, and torch's own pickling is slow.
    raw = [tensor.contiguous().reshape(-1).view(torch.uint8).numpy() for tensor in local]
    offers = _swap(f"{call} of {shapes}", raw, members)
    place = members.index(current().rank)
    results = []
    for index, (tensor, own) in enumerate(zip(tensors, local, strict=True)):
        copies = [_like(own, offer[index]) for offer in offers]
        results.append(combine(copies, place).to(tensor.device, own.dtype))
    return results


def _like(model: Any, raw: Any) -> Any:
    return torch.from_numpy(raw).view(model.dtype).reshape(model.shape) if model.numel() else model


def _reduced(reduce_type: str, copies: list[Any], scale: float) -> Any:
    """In rank order, so that all cores get the very same bits."""
    total = functools.reduce(_REDUCTIONS[reduce_type], copies)
    return total if scale == 1 else total * scale


def _check_reduction(reduce_type: str) -> None:
    if reduce_type not in _REDUCTIONS:
        raise ValueError(f"unknown reduction {reduce_type!r}; use one of {', '.join(_REDUCTIONS)}")


def _delivered(results: list[Any], inputs: Any, output: Any) -> Any:
    single = isinstance(inputs, torch.Tensor)
    if output is None:
        return results[0] if single else results
    with torch.no_grad():
        for target, result in zip([output] if single else output, results, strict=True):
            target.copy_(result)
    return output


def _shard(tensor: Any, dim: int, count: int, members: int, place: int) -> Any:
    if count != members or tensor.size(dim) % count:
        raise ValueError(f"cannot split size {tensor.size(dim)} into {count} shards for {members} cores")
    return tensor.chunk(count, dim)[place]


def all_reduce(reduce_type: str, inputs: Any, scale: float = 1.0, groups: Groups = None, *_: Any, **__: Any) -> Any:
    _check_reduction(reduce_type)
    single = isinstance(inputs, torch.Tensor)
    inputs = inputs if single else list(inputs)
    results = _collective(
        f"all_reduce ({reduce_type})", inputs, groups, lambda copies, _: _reduced(reduce_type, copies, scale)
    )
    return _delivered(results, inputs, None if single else inputs)


def all_gather(value: Any, dim: int = 0, groups: Groups = None, output: Any = None, *_: Any, **__: Any) -> Any:
    results = _collective("all_gather", value, groups, lambda copies, _: torch.cat(torch.atleast_1d(copies), dim))
    return _delivered(results, value, output)


def reduce_scatter(
    reduce_type: str,
    input: Any,
    scale: float,
    scatter_dim: int,
    shard_count: int,
    groups: Groups = None,
    output: Any = None,
    *_: Any,
    **__: Any,
) -> Any:
    def combine(copies: list[Any], place: int) -> Any:
        return _shard(_reduced(reduce_type, copies, scale), scatter_dim, shard_count, len(copies), place)

    _check_reduction(reduce_type)
    return _delivered(_collective(f"reduce_scatter ({reduce_type})", input, groups, combine), input, output)


def all_to_all(
    value: Any,
    split_dimension: int,
    concat_dimension: int,
    split_count: int,
    groups: Groups = None,
    *_: Any,
    **__: Any,
) -> Any:
    def combine(copies: list[Any], place: int) -> Any:
        shards = [_shard(copy, split_dimension, split_count, len(copies), place) for copy in copies]
        return torch.cat(shards, concat_dimension)

    return _collective("all_to_all", value, groups, combine)[0]


def collective_permute(value: Any, pairs: Sequence[Sequence[int]]) -> Any:
    members = sorted({rank for pair in pairs for rank in pair})
    if current().rank not in members:
        return torch.zeros_like(value)
    source = next((source for source, target in pairs if target == current().rank), None)

    def combine(copies: list[Any], place: int) -> Any:
        return torch.zeros_like(copies[place]) if source is None else copies[members.index(source)]

    return _collective("collective_permute", value, [members], combine)[0]


def xla_rendezvous(payload: bytes = b"", ordinals: Sequence[int] | None = None, tag: str | None = None) -> list[bytes]:
    """torch_xla's version would work too, at the price of a compile for each length of payload."""
    if ordinals and len(ordinals) != current().world_size:
        raise ValueError("a rendezvous must include all cores")
    if not isinstance(payload, bytes):
        raise TypeError(f"the payload of a rendezvous must be bytes, not {type(payload).__name__}")
    current().runtime.sync()
    return _swap("rendezvous", payload, _members(None))
