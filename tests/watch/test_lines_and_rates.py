from hypothesis import given
from hypothesis import strategies as st

from tpu_magic.protocol import counters as c
from tpu_magic.protocol.report import SlotReport
from tpu_magic.watch.core_history import CoreHistory
from tpu_magic.watch.output import LineMerger, LineSplitter


@given(st.lists(st.tuples(st.integers(0, 2), st.sampled_from("abc"), st.sampled_from([0, 0, 0.2, 1]))))
def test_merging_keeps_every_cores_lines_in_order(prints):
    merger, now, shown = LineMerger(), 0, []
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
    splitter, data = LineSplitter(), text.encode()
    lines = [line for start in range(0, len(data), step) for line in splitter.feed(data[start : start + step], 0)]
    assert lines + splitter.feed(b"", 0, final=True) == text.splitlines()


def test_speed_and_forecast_vanish_in_a_pause():
    history, views = CoreHistory(), []
    for second in range(30):
        slot = [0] * c.COLLECTIVE_LOG
        slot[c.STAGE], slot[c.TOTAL_STEPS], slot[c.STEPS] = c.Stage.RUNNING, 100, 2 * min(second, 20)
        history.update(second, SlotReport(slot))
        views.append(history.view(second, 0))
    assert [(view.rate, view.progress.eta) for view in (views[20], views[29])] == [(2, 30), (0, None)]
