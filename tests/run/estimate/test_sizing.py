import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic.diagnosis.catalogue import finding
from tpu_magic.protocol.estimate import Block, Estimate, Footprint, Remedy
from tpu_magic.run.estimate.out_of_memory import worded
from tpu_magic.run.estimate.sizing import estimate, padding
from tpu_magic.tpus import Tpu, parse_tpu, shard_counts


@pytest.mark.parametrize(
    ("typed", "tpu"),
    [("v5e-8", ("v5e", 8)), ("TPU V5litepod-4", ("v5e", 4)), ("v4-8", ("v4", 4)), ("v3 8", ("v3", 8))]
    + [("tpu7x-8", ("7x", 8))],
)
def test_a_tpus_name_gives_its_devices(typed, tpu):
    assert parse_tpu(typed) == tpu == parse_tpu(str(Tpu(*tpu)))


@pytest.mark.parametrize(("typed", "said"), [("v5e", "how large"), ("v5-8", "generations"), ("v4-3", "no TPU v4-3")])
def test_a_name_that_is_unclear_says_why(typed, said):
    with pytest.raises(ValueError, match=said):
        parse_tpu(typed)


@given(st.lists(st.integers(1, 200), max_size=4), st.sampled_from([1, 2, 4, 6, 8, 16]))
def test_shards_are_equal_and_as_many_as_the_shape_allows(shape, chips):
    counts = shard_counts(tuple(shape), chips)
    assert all(size % count == 0 for size, count in zip(shape, counts, strict=True))
    assert math.prod(counts) == math.gcd(math.prod(shape), chips)


@pytest.mark.parametrize(
    ("shape", "factor"), [((8, 128), 1), ((1152, 192, 192), 4 / 3), ((128, 64, 7, 7), 1), ((4, 10), 25.6), ((9,), 1)]
)
def test_padding(shape, factor):
    assert padding(shape) == pytest.approx(factor)


@given(st.integers(1, 2**16), st.integers(1, 64), st.integers(1, 2**15), st.booleans())
def test_the_range_is_ordered_and_a_batch_that_is_offered_fits(width, rows, length, is_per_core):
    state = {Block(kind, (width, 8192), 4): 4 for kind in ("weights", "gradients", "optimizer state")}
    footprint = Footprint({**state, Block("activations", (rows, length, 1024), 4): 20}, rows, backward_passes=1)
    found = estimate(footprint, Tpu("v5e", 8), is_per_core=is_per_core, shard="off")
    assert sum(found.parts.values()) == 3 * 4 * width * 8192 * 4 <= found.low <= found.high
    assert (found.verdict == "fits", found.verdict == "too-large") == (
        found.high <= found.limit,
        found.low > found.limit,
    )
    assert all(own.high <= found.limit for own in found.remedies if own.change.startswith("a batch"))


@pytest.mark.parametrize(
    ("verdict", "of_the_remedies", "advice"),
    [
        ("fits", ["fits"], "the first step should fit"),
        ("too-large", ["unsure", "fits"], "use change 1, which needs"),
        ("too-large", ["unsure", "too-large"], "try change 0, which needs"),
        ("too-large", ["too-large"], "take a smaller model"),
        ("unsure", [], "the usual advice"),
    ],
)
def test_a_run_that_was_out_of_memory_is_advised_the_smallest_change(verdict, of_the_remedies, advice):
    remedies = tuple(Remedy(f"change {at}", own, 1, 2) for at, own in enumerate(of_the_remedies))
    figures = Estimate(verdict, 2, 4, 3, 0, parts={"weights": 1}, remedies=remedies)
    assert worded(finding("hbm-oom", "Full.", fix="the usual advice"), figures).fix.startswith(advice)
