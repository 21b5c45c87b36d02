import ast
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic import options
from tpu_magic.errors import BadUsage
from tpu_magic.run.outcome import Run
from tpu_magic.transfer.names import analyse
from tpu_magic.transfer.usage import Usage
from tpu_magic.views import dashboard
from tpu_magic.views.scene import Heading, Scene
from tpu_magic.watch.lines import Merger, Splitter
from tpu_magic.watch.series import Series
from tpu_magic.watch.snapshot import Core, Snapshot
from tpu_magic.watch.tracker import Tracker
from tpu_magic.wire import board as b
from tpu_magic.wire.job import Layout


@pytest.mark.parametrize(
    ("source", "needed"),
    [
        ("a = a + b", "a b"),
        ("a = 1\nb = a", ""),
        ("a += 1", "a"),
        ("if c:\n  a = 1\nb = a", "c a"),
        ("if c:\n  a = 1\nelse:\n  a = 2\nb = a", "c"),
        ("for a in c:\n  b = a\nd = b", "c b"),
        ("with c as a:\n  b = a\nd = b", "c"),
        ("try:\n  a = c\nexcept E as e:\n  b = a, e", "c E a"),
        ("b = [a for a in c if a > d]\ne = a", "c d a"),
        ("def f(x=d):\n  return a, x, g()\ndef g():\n  return b\na = 1\nf()", "d b"),
        ("def f():\n  return a\nf()\na = 1", "a"),
        ("def unused():\n  return a", ""),
        ("class A(B):\n  k = c\n  def f(self):\n    return k\nA()", "B c k"),
        ("import a.b as c, d.e\nf = c, d, lambda x: x + g", "g"),
        ("match c:\n  case [a, *b]:\n    d = a, b", "c"),
    ],
)
def test_names_that_may_be_read_before_they_are_assigned(source, needed):
    assert set(analyse(ast.parse(source)).needed) == set(needed.split())


@pytest.mark.parametrize(
    ("source", "mode"),
    [
        ("import torch_xla as t\nt.launch(f)", "once"),
        ("from accelerate import notebook_launcher as go\ngo(f)", "once"),
        ("import lightning as L\nL.Trainer().fit(m)", "once"),
        ("from transformers import Trainer\nTrainer().train()", "cores"),
        ("import torch_xla\nrocket.launch()  # xmp.spawn\n'torch_xla.launch(f)'", "cores"),
        ("import torch_xla\ndef unused():\n  torch_xla.launch(f)", "cores"),
        ("from torch_xla import runtime\nruntime.use_spmd()", "spmd"),
    ],
)
def test_the_mode_that_auto_picks(source, mode):
    tree, usage = ast.parse(source), Usage()
    usage.add_tree(tree, {}, analyse(tree).unused)
    assert usage.mode({}) == mode


def test_flags():
    parser = options.built("%%tpu_train", options.add_run_flags)
    line = "--cores 4x2 --out a,b --hang-timeout 1.5m --ram-limit 500MB --retries 2  # why"
    assert options.options_from(options.RunOptions, parser.parse_line(line)) == options.RunOptions(
        cores=(4, 2), out=["a", "b"], hang_timeout=90, ram_limit=500_000_000, retries=2, on_hang="retry"
    )
    for bad in ("--name ../x", "--time-limit 0", "--ram-limit 2", "--out a.b", "--seed -1", "--ret 1", "'"):
        with pytest.raises(BadUsage):
            parser.parse_line(bad)


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from("abc"), st.sampled_from([0, 0, 0.2, 1]))))
def test_merging_keeps_every_cores_lines_in_order(prints):
    merger, now, shown = Merger(), 0, []
    for rank, text, pause in prints:
        merger.add(rank, [text], now := now + pause)
        shown += merger.take(now, range(3))
    shown += merger.take(now, range(3), final=True)
    texts = []
    for line in shown:
        reference = line.text.startswith("(the same as") and int(line.text.split()[-3])
        texts.append(texts[-reference] if reference else line.text)
    for rank in range(3):
        own = [text for line, text in zip(shown, texts, strict=True) if rank in line.ranks]
        assert own == [text for speaker, text, _ in prints if speaker == rank]


@given(st.text("aé😀\n", max_size=40), st.integers(1, 5))
def test_lines_survive_any_split_of_their_bytes(text, step):
    splitter, data = Splitter(), text.encode()
    lines = [line for start in range(0, len(data), step) for line in splitter.feed(data[start : start + step], 0)]
    assert lines + splitter.feed(b"", 0, final=True) == text.splitlines()


def test_a_long_curve_is_bounded_and_keeps_its_end_and_its_first_nan():
    series = Series(100)
    for step in range(100_000):
        series.add(step, math.nan if step == 777 else step)
    steps = [step for step, _ in series.points()]
    assert len(steps) <= 102 and steps == sorted(steps) and {0, 777, 99_999} <= set(steps)


def test_speed_and_forecast_vanish_in_a_pause():
    slot = memoryview(bytearray(8 * b.LEDGER)).cast("q")
    slot[b.STAGE], slot[b.TOTAL_STEPS], tracker = b.Stage.RUNNING, 100, Tracker(slot)
    views = []
    for second in range(30):
        slot[b.STEPS] = 2 * min(second, 20)
        tracker.update(second, spoke=False)
        views.append(tracker.view(second, 0))
    assert [(view.rate, view.progress.eta) for view in (views[20], views[29])] == [(2, 30), (0, None)]


def test_hbm_shows_where_the_runtime_gives_it(tmp_path):
    def drawn(**hbm):
        snapshot = Snapshot(1, (Core(0, **hbm),), Core(None))
        return dashboard.live(Scene(Heading(Layout("tpu", 1, 1, "v5e"), "cores"), Run("x", tmp_path), snapshot), True)

    assert "HBM" not in drawn() and "2.0 GiB of 16.0 GiB" in drawn(hbm_used=2**31, hbm_limit=2**34)
