"""`tpu.gather`, on the host: values of any type and shape, with no graph to compile."""

from typing import Any

from tpu_magic.transfer.parcel import Packed
from tpu_magic.transfer.pickling import Unpickler
from tpu_magic.transfer.results import CpuPickler
from tpu_magic.worker.seat import Seat


def gather(seat: Seat, value: Any) -> list[Any]:
    # A peer's pending collective could otherwise wait for ours while we wait for the peer.
    seat.runtime.sync()
    namespace = vars(seat.module)
    # By name, so that an instance of a notebook class arrives as an instance of this core's class.
    classes = {name: kind for name, kind in namespace.items() if isinstance(kind, type)}
    CpuPickler(packed := Packed(), namespace, list(classes.values())).dump(value)
    offers = seat.swap("tpu.gather", (list(classes), b"".join(packed.stream), list(map(bytearray, packed.buffers))))
    return [_load(namespace, *offer) for offer in offers]


def _load(namespace: dict[str, Any], names: list[str], stream: bytes, buffers: list[bytearray]) -> Any:
    return Unpickler(stream, buffers, lambda place: namespace[names[place]], shared=False).load()
