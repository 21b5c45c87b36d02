import os
import random

import pytest

from tpu_magic.transfer.bulk_write import WINDOW, write_pieces


@pytest.mark.parametrize("in_memory", [True, False])
@pytest.mark.parametrize("seed", range(6))
def test_pieces_land_where_they_belong_and_nothing_old_stays(tmp_path, in_memory, seed):
    chance, expected, pieces = random.Random(seed), bytearray(), []
    for _ in range(5):
        expected += bytes(chance.choice([0, 1, -len(expected) % WINDOW]))
        data = chance.randbytes(chance.choice([0, 1, 70_000, WINDOW - 1, WINDOW + 1]))
        pieces.append((len(expected), memoryview(data)))
        expected += data
    with open(os.memfd_create("test") if in_memory else tmp_path / "file", "w+b", buffering=0) as file:
        file.write(b"old" * 1000)
        write_pieces(file.fileno(), pieces, len(expected))
        file.seek(0)
        is_exact = file.read() == expected  # apart, or a failure would print megabytes
    assert is_exact


def test_nothing_of_the_earlier_contents_shows_in_a_gap(tmp_path):
    with open(tmp_path / "file", "wb") as file:
        write_pieces(file.fileno(), [(0, memoryview(b"older"))], 5)
        write_pieces(file.fileno(), [(2, memoryview(b"x"))], 4)
    assert (tmp_path / "file").read_bytes() == b"\0\0x\0"
