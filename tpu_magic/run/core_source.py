"""One chip of a map, on which its items run one after another."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tpu_magic.hosts.host import Host
from tpu_magic.protocol.job import Layout
from tpu_magic.run.request import PackedCell


@dataclass(frozen=True)
class MapSlot:
    """All but the host and the index are the same for a whole map, whose inputs are packed once."""

    host: Host
    index: int
    count: int
    layout: Layout
    packed_cell: PackedCell
    inputs: BinaryIO
    deadline: float | None
    interrupted: Callable[[], int]
    # For the items' records, inside that of the map.
    folder: Path
