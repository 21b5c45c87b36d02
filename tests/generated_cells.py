"""Writes cells that build, change, share and delete variables, for the tests that compare with plain Python."""

from hypothesis import strategies as st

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
