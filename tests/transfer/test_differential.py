"""Generated cells, in plain Python and under %%tpu_train: the variables are the same afterwards."""

import os

import pytest
from generated_cells import NAMES, PRELUDE, written_and_run
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

CELLS = int(os.environ.get("DIFFERENTIAL_CELLS", 12))
SEQUENCES = int(os.environ.get("DIFFERENTIAL_SEQUENCES", 12))


# No shrinking: each try is a run, and the cells are short as they are.
def tries(count):
    return settings(max_examples=count, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


def start(kernel, draw):
    plain = {"__name__": "plain"}
    exec(PRELUDE, plain)
    first = written_and_run(draw, plain, 8).replace("tpu.device", "'cpu'")
    kernel.run(f"for name in {NAMES}: globals().pop(name, None)\n{first}")
    return plain, [first]


def test_a_cell_leaves_no_difference_from_plain_python(kernel):
    kernel.run(PRELUDE)

    @tries(CELLS)
    @given(st.data())
    def check(data):
        plain, story = start(kernel, data.draw)
        story.append("%%tpu_train --cores 1\n" + written_and_run(data.draw, plain, data.draw(st.integers(1, 6))))
        kernel.run(story[-1], attended=False)
        assert kernel.value(f"state_of(globals(), {NAMES})") == plain["state_of"](plain, NAMES), "\n---\n".join(story)

    check()


def overwriting(draw, plain, same):
    """A line that gives one result, whatever a failed cell has changed. It has not assigned the names `same`."""
    forms = {"list": ["{t}.clear()", "{t}[:] = [5]"], "set": ["{t}.clear()"], "Box": ["{t}.p = 5"]}
    forms |= {"dict": ["{t}.clear()", "{t}['k'] = 5"], "ndarray": ["{t}[:] = 0"], "Tensor": ["{t}.zero_()"]}
    forms["Linear"] = ["{t}.load_state_dict({{'weight': torch.ones(1, 1)}})"]
    lines = [form.format(t=name) for name in same for form in forms.get(type(plain[name]).__name__, ())]
    exec(line := draw(st.sampled_from([*lines * 3, *(f"{name} = 7" for name in NAMES)])), plain)
    return line


@pytest.mark.parametrize("flags", ["--cores 1", "--mode cores"])
def test_a_sequence_on_kept_cores_leaves_no_difference_from_plain_python(keeper, flags):
    keeper.run(PRELUDE)

    @seed(flags)
    @tries(SEQUENCES // 2)
    @given(st.data())
    def check(data):
        draw = data.draw
        plain, story = start(keeper, draw)
        # While a failed cell's results are only on the cores: the variables as they were before it.
        before, line = None, f"%%tpu_train --keep --new-cores {flags}"

        def run(code, status="ok"):
            story.append(code)
            cell = keeper.attempt(code, attended=False)
            assert cell.status == status and "had a fault" not in cell.text, "\n---\n".join([*story, cell.text])

        def compare():
            names = [name for name in NAMES if name in plain]
            variables = f"dict({', '.join(f'{name}={name}' for name in names)})"
            run(f"{line}\nseen = state_of({variables}, {names}, False)")
            wanted = plain["state_of"](plain, names, False), plain["state_of"](plain, names)
            assert keeper.value(f"seen, state_of(globals(), {names})") == wanted, "\n---\n".join(story)

        for kind in ["kept", *draw(st.lists(st.sampled_from(["notebook", "kept", "failed"]), min_size=3, max_size=6))]:
            count = draw(st.integers(1, 3))
            if kind == "notebook" and before is not None:
                same = [name for name in before if plain.get(name) is before[name]]
                run(overwriting(draw, plain, same))
                if draw(st.booleans()):
                    before = compare()
            elif kind == "notebook":
                run(written_and_run(draw, plain, count).replace("tpu.device", "'cpu'"))
            elif kind == "kept":
                run(f"{line}\n{written_and_run(draw, plain, count)}")
            else:
                if is_first := before is None:
                    before = {name: plain[name] for name in NAMES if name in plain}
                run(f"{line}\n{written_and_run(draw, plain, count)}\n1 / 0", "error")
                if is_first and keeper.last("bool(run.results.listed())") and draw(st.booleans()):
                    before = run("%tpu_runs --restore")
            line = "%%tpu_train"
        compare()

    check()
