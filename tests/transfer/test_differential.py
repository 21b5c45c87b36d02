"""Generated cells, in plain Python and under %%tpu_train: the variables are the same afterwards."""

import os

import pytest
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

CELLS = int(os.environ.get("DIFFERENTIAL_CELLS", 24))
SEQUENCES = int(os.environ.get("DIFFERENTIAL_SEQUENCES", 12))
NAMES = [f"v{number}" for number in range(6)]
PRELUDE = """
import numpy as np, torch
from collections import OrderedDict, defaultdict
from notebook_state import state_of
class Box:
    def __init__(self, **parts): vars(self).update(parts)
def net(weight):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(model.weight, weight)
    return model
def train(model, device):
    with torch.no_grad():
        model.to(device).weight.add_(1)
"""
NEW = [
    *("{n}", "'s{n}'", "{{{n}}}", "np.full(2, {n})", "torch.full((2,), {n})", "net({n})", "net({n})"),
    *("[{x}, {y}]", "[{x}]", "[]", "({x}, {y})", "{{'k': {x}}}", "Box(p={x})", "Box(p={x}, q={y})"),
    *("OrderedDict(k={x})", "defaultdict(list, k={x})"),
]
MAPPING = ["{t}['k'] = {x}", "{t}['j'] = {x}", "{t}.pop('k', 0)", "{t}.clear()"]
CHANGES = {
    "list": ["{t}.append({x})", "{t}[:1] = [{x}]", "{t}.reverse()", "del {t}[:1]"],
    **dict.fromkeys(("dict", "OrderedDict", "defaultdict"), MAPPING),
    "set": ["{t}.add({n})"],
    "Box": ["{t}.p = {x}", "{t}.q = {x}", "vars({t}).pop('p', 0)"],
    "ndarray": ["{t}[0] += 1"],
    "Tensor": ["{t}.add_(1)", "{t}.numpy()[1] = {n}"],
    "Linear": ["train({t}, {device})", "train({t}, 'cpu')", "vars({t})['p'] = {x}"],
}


def places(namespace):
    from notebook_state import parts_of

    level = found = {name: namespace[name] for name in NAMES if name in namespace}
    for _ in range(2):
        level = {path + way: part for path, value in level.items() for way, part in parts_of(value).items()}
        found = found | level
    # A weight that is taken out of its model is another object on a device, and the same one on the CPU.
    return {path: value for path, value in found.items() if not path.endswith(".weight")}


def statement(draw, namespace):
    known = places(namespace)
    numbers = st.integers(0, 9)
    old = st.sampled_from(list(known)) if known else numbers.map(str)
    new = st.builds(lambda form, n, x, y: form.format(n=n, x=x, y=y), st.sampled_from(NEW), numbers, old, old)
    targets = [path for path, value in known.items() if type(value).__name__ in CHANGES]
    action = draw(st.sampled_from(["build"] * 3 + ["alias", "delete"] * bool(known) + ["change"] * 4 * bool(targets)))
    if action == "delete":
        return f"del {draw(st.sampled_from([name for name in NAMES if name in namespace]))}"
    if action != "change":
        return f"{draw(st.sampled_from(NAMES))} = {draw(new if action == 'build' else old)}"
    target = draw(st.sampled_from(targets))
    form = draw(st.sampled_from(CHANGES[type(known[target]).__name__]))
    return form.format(t=target, x=draw(old | new), n=draw(numbers), device="tpu.device")


def written_and_run(draw, namespace, count):
    lines = []
    for _ in range(count):
        lines.append(statement(draw, namespace))
        exec(lines[-1].replace("tpu.device", "'cpu'"), namespace)
    return "\n".join(lines)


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
