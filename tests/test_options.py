import pytest

from tpu_magic import options
from tpu_magic.errors import BadUsage


def test_flags():
    parser = options.built("%%tpu_train", options.add_run_flags)
    line = "--cores 4x2 --out a,b --hang-timeout 1.5m --ram-limit 500MB --retries 2  # why"
    assert options.options_from(options.RunOptions, parser.parse_line(line)) == options.RunOptions(
        cores=(4, 2), out=["a", "b"], hang_timeout=90, ram_limit=500_000_000, retries=2, on_hang="retry"
    )
    for bad in ("--name ../x", "--time-limit 0", "--ram-limit 2", "--out a.b", "--seed -1", "--ret 1", "'"):
        with pytest.raises(BadUsage):
            parser.parse_line(bad)
