"""Between the notebook and kept cores, the latest assignment wins."""

import pytest

COUNTED = """
class Counted:
    def __init__(self, value): self.value = value
    def __setstate__(self, state):
        print('arrived')
        vars(self).update(state)
"""


def on_cores(kernel, expression):
    kernel.run(f"%%tpu_train\nanswer = [{expression}]")
    return kernel.value("answer[0]")


@pytest.mark.parametrize(
    ("first", "change", "expression", "expected"),
    [
        ("rate = 0.1", "rate = 0.01", "rate", 0.01),
        ("def f(): return 1", "def f(): return 2", "f()", 2),
        ("k = 1\ndef f(): return k", "k = 2", "f()", 2),
        ("def g(): return 1\ndef f(): return g()", "def g(): return 2", "f()", 2),
        ("config = {'lr': 1}", "config['lr'] = 2", "config['lr']", 2),
        ("config = {'a': {'b': [1]}}", "config['a']['b'].append(2)", "config['a']['b']", [1, 2]),
        ("class CFG: lr = 1", "CFG.lr = 2", "CFG.lr", 2),
        ("class C: pass\nc = C(); c.x = 1", "c.x = 2", "c.x", 2),
        ("a = np.zeros(2**20)", "a[2**19] = 5", "float(a.sum())", 5),
        ("t = torch.zeros(2**20)", "t[77] = 5", "float(t.sum())", 5),
        ("t = torch.zeros(2**20)", "t.numpy()[77] = 5", "float(t.sum())", 5),
        ("t = torch.zeros(3); d = TensorDataset(t)", "t += 1", "float(d[0][0])", 1),
        ("import pandas as pd; df = pd.DataFrame({'a': [1]})", "df['b'] = 2", "list(df)", ["a", "b"]),
        ("m = nn.Linear(1, 1)", "m.eval()", "m.training", False),
        ("m = nn.Sequential(nn.Linear(1, 1))", "m.append(nn.ReLU())", "len(m)", 2),
        ("os.environ['V'] = '1'", "os.environ['V'] = '2'", "os.environ['V']", "2"),
        ("os.mkdir('sub')", "os.chdir('sub')", "os.getcwd().endswith('sub')", True),
    ],
)
def test_what_the_notebook_changes_is_sent_again(keeper, first, change, expression, expected):
    keeper.run(first)
    keeper.run(f"%%tpu_train --keep\n_ = {expression}")
    assert on_cores(keeper, expression) != expected
    keeper.run(change)
    assert on_cores(keeper, expression) == expected


def test_a_name_that_the_cores_set_later_stays_theirs_until_the_notebook_sets_it(keeper):
    keeper.run("n = 5")
    keeper.run("%%tpu_train --keep\nn = n + 1 + tpu.rank")
    assert on_cores(keeper, "tpu.gather(n)") == [6, 7]
    keeper.run("n = 5")
    assert on_cores(keeper, "tpu.gather(n)") == [5, 5]


def test_a_result_that_came_back_does_not_replace_each_cores_own(keeper):
    keeper.run("%%tpu_train --keep\nseen = [tpu.rank]")
    keeper.run("%%tpu_train\nseen.append(9)")
    assert keeper.value("seen") == [0, 9]
    assert on_cores(keeper, "tpu.gather(seen)") == [[0, 9], [1, 9]]


def test_a_function_of_the_cores_sees_the_notebooks_new_value(keeper):
    keeper.run("rate = 1")
    keeper.run("%%tpu_train --keep\ndef scaled(x): return x * rate")
    keeper.run("rate = 3")
    assert on_cores(keeper, "scaled(2)") == 6


def test_a_function_of_the_notebook_sees_the_variables_of_the_cores(keeper):
    keeper.run("%%tpu_train --keep\nticks = iter(range(5, 9))")
    keeper.run("def tick(): return next(ticks)")
    assert [on_cores(keeper, "tick()") for _ in range(2)] == [5, 6]


def test_an_unchanged_input_is_sent_once(keeper):
    keeper.run(COUNTED + "data = Counted(np.ones(2**18))")
    assert "arrived" in keeper.run("%%tpu_train --keep\ndata").stdout
    keeper.run("holder = [data]")
    assert "arrived" not in keeper.run("%%tpu_train\nsame = holder[0] is data").stdout
    assert keeper.value("same")


def test_a_variable_that_the_cell_does_not_use_is_not_read(keeper):
    keeper.run("class Loud:\n    def __reduce__(self): print('read'); return Loud, ()\nloud = Loud()")
    keeper.run("%%tpu_train --keep\n_ = loud")
    assert "read" not in keeper.run("%%tpu_train\npass").stdout


TRAIN = """
tpu.replicate(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def train(): model(torch.ones(1, 2, device=tpu.device)).sum().backward(); tpu.step(optimizer)
"""


def test_weights_loaded_in_the_notebook_reach_the_model_that_the_optimizer_trains(keeper):
    keeper.run("model = nn.Linear(2, 1, bias=False)")
    keeper.run(f"%%tpu_train --keep\n{TRAIN}\ntrain()")
    keeper.run("model.load_state_dict({'weight': torch.ones(1, 2)})")
    keeper.run("%%tpu_train\ntrain()")
    assert keeper.value("model.weight.tolist()") == [pytest.approx([0.9, 0.9])]


def test_a_small_change_in_the_notebook_does_not_undo_training_that_has_not_come_back(keeper):
    keeper.run("model = nn.Linear(2, 1, bias=False); nn.init.ones_(model.weight)")
    keeper.run(f"%%tpu_train --keep\n{TRAIN}")
    keeper.fail("%%tpu_train\ntrain()\ntypo")
    keeper.run("model.eval()")
    assert on_cores(keeper, "(model.training, model.weight.tolist())") == (False, [pytest.approx([0.9, 0.9])])
    assert keeper.value("model.weight.tolist()") == [pytest.approx([0.9, 0.9])]


def test_a_new_rate_in_the_notebooks_optimizer_is_used(keeper):
    keeper.run("model = nn.Linear(2, 1, bias=False); nn.init.ones_(model.weight)")
    keeper.run("optimizer = torch.optim.SGD(model.parameters(), lr=0.1)")
    step = "model(torch.ones(1, 2, device=tpu.device)).sum().backward(); tpu.step(optimizer)"
    keeper.run(f"%%tpu_train --keep\ntpu.replicate(model)\n{step}")
    keeper.run("optimizer.param_groups[0]['lr'] = 0.5")
    keeper.run(f"%%tpu_train\n{step}")
    assert keeper.value("model.weight.tolist()") == [pytest.approx([0.4, 0.4])]


def test_a_model_that_the_cores_have_made_comes_back_after_each_cell(keeper):
    keeper.run(f"%%tpu_train --keep\nmodel = nn.Linear(2, 1, bias=False); nn.init.ones_(model.weight)\n{TRAIN}")
    for weight in (0.9, 0.8):
        keeper.run("%%tpu_train\ntrain()")
        assert keeper.value("model.weight.tolist()") == [pytest.approx([weight, weight])]


def test_running_the_cell_again_with_a_new_model_trains_that_one(keeper):
    for start in (1, 2):
        keeper.run(f"model = nn.Linear(2, 1, bias=False); nn.init.constant_(model.weight, {start})")
        keeper.run(f"%%tpu_train --keep\n{TRAIN}\ntrain()")
        assert keeper.value("model.weight.tolist()") == [pytest.approx([start - 0.1] * 2)]


def test_out_fetches_a_variable_of_an_earlier_cell(keeper):
    keeper.run("%%tpu_train --keep --out none_yet\nnone_yet = 0\nhidden = torch.ones(2, device=tpu.device)")
    keeper.run("%%tpu_train --out hidden\npass")
    assert keeper.value("hidden.tolist()") == [1, 1]


def test_random_numbers_go_on_until_the_notebook_seeds_again(keeper):
    keeper.run("torch.manual_seed(1)")
    keeper.run("%%tpu_train --keep\npass")
    first, second = (on_cores(keeper, "float(torch.rand(()))") for _ in range(2))
    keeper.run("torch.manual_seed(1)")
    assert first != second and on_cores(keeper, "float(torch.rand(()))") == first


def test_an_edited_module_is_pointed_out(keeper):
    module = keeper.directory / "kept_helper.py"
    module.write_text("VALUE = 1")
    keeper.run("%%tpu_train --keep\nimport kept_helper")
    module.write_text("VALUE = 22")
    assert "importlib.reload(kept_helper)" in keeper.run("%%tpu_train\nkept_helper.VALUE").text
    assert on_cores(keeper, "__import__('importlib').reload(kept_helper).VALUE") == 22
    assert "reload" not in keeper.run("%%tpu_train\npass").text


@pytest.mark.parametrize(
    ("change", "expression", "expected"),
    [
        ("df.loc[0, 'a'] = 9", "int(held.df.a[0])", 9),
        ("table[0] = 9", "float(held.rows[0])", 9),
        ("tensor[0] = 9", "float(held.part[0])", 9),
        ("nested['inner'].append(9)", "held.inner", [9]),
    ],
)
def test_a_change_reaches_what_only_the_cores_have_built_from_it(keeper, change, expression, expected):
    keeper.run("df, nested = __import__('pandas').DataFrame({'a': [1]}), {'inner': []}")
    keeper.run("table, tensor = np.zeros(2**22), torch.zeros(2**23)")
    keeper.run("""%%tpu_train --keep
held = __import__("types").SimpleNamespace(df=df, rows=table[:2], part=tensor[:2], inner=nested["inner"])
held.lock = threading.Lock()""")
    keeper.run(change)
    assert on_cores(keeper, expression) == expected


def test_what_the_notebook_sets_in_its_own_module_arrives(keeper):
    (keeper.directory / "own_settings.py").write_text(
        "LR = 1\nclass CFG: sizes = [1]\ndef both(): return LR, CFG.sizes"
    )
    keeper.run("import own_settings\nfrom own_settings import CFG\nCFG.sizes.append(2)")
    keeper.run("%%tpu_train --keep\nfirst = own_settings.both()")
    keeper.run("own_settings.LR = 2")
    assert (keeper.value("first"), on_cores(keeper, "own_settings.both()")) == ((1, [1, 2]), (2, [1, 2]))
    keeper.run("del sys.modules['own_settings']")


def test_each_core_keeps_its_own_entries_of_a_dict_that_the_notebook_changes(keeper):
    keeper.run("state = {'lr': 1}")
    keeper.run("%%tpu_train --keep\nstate['rank'] = tpu.rank")
    keeper.run("state['lr'] = 2")
    assert on_cores(keeper, "tpu.gather(state)") == [{"lr": 2, "rank": 0}, {"lr": 2, "rank": 1}]


DIVERGED = """%%tpu_train --keep
tpu.replicate(model).train()(torch.randn(4, 2).to(tpu.device))
nn.init.constant_(model[0].weight, 1e9)
history.append(1), state.update(step=100)
1 / 0"""
READ = "(model[0].weight.sum().item(), model[1].running_var.item(), model.training, history, state)"


@pytest.fixture
def diverged(keeper):
    keeper.run("""model, history, state = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1)).eval(), [], {"step": 0}
nn.init.ones_(model[0].weight)
good = {key: value.clone() for key, value in model.state_dict().items()}
def forget(items): items.clear()
def show(items): print([item for item in items])""")
    keeper.fail(DIVERGED)
    return keeper


def test_going_back_to_what_the_notebook_has_undoes_a_failed_cell(diverged):
    diverged.run("model.load_state_dict(good); model.eval(); history.clear(); state['step'] = 0")
    assert on_cores(diverged, READ) == (2, 1, False, [], {"step": 0}) == diverged.value(READ)


def test_looking_at_the_notebooks_values_undoes_nothing(diverged):
    diverged.run("show(history); print(model, len(state)); state['lr'] = 2")
    seen = on_cores(diverged, READ)
    assert (seen[0], *seen[2:]) == (2e9, True, [1], {"step": 100, "lr": 2}) and diverged.value(READ) == seen


@pytest.mark.parametrize(
    ("code", "name"), [("forget(history)", "history"), ("for p in model.parameters(): p.data.mul_(1)", "model")]
)
def test_a_write_that_cannot_be_followed_is_refused_until_the_user_chooses(diverged, code, name):
    diverged.run(code)
    _, found = diverged.fail(f"%%tpu_train\nanswer = {READ}")
    assert found.code == "cannot-send" and f"--send {name}`" in found.fix and "--restore" in found.fix
    diverged.run(f"%%tpu_train --send {name}\nanswer = {READ}")
    assert diverged.value("answer[0], answer[3]") == ((2, [1]) if name == "model" else (2e9, []))


def test_a_new_model_that_the_kept_optimizer_lacks_is_an_error(keeper):
    keeper.run("model = nn.Linear(2, 1)")
    keeper.run(f"%%tpu_train --keep --mode cores\n{TRAIN}\ntrain()")
    keeper.run("model = nn.Linear(2, 1)")
    assert keeper.fail("%%tpu_train\ntpu.replicate(model)\nfor _ in range(9): train()")[1].code == "optimizer-detached"


def test_a_tracker_of_the_notebook_gets_the_values_of_a_later_cell(keeper):
    keeper.run("""from torch.utils.tensorboard import SummaryWriter
class Noting(SummaryWriter):
    def add_scalar(self, *values): noted.append(values)
noted, writer = [], Noting("logs")""")
    for flags in ("--keep", ""):
        keeper.run(f"%%tpu_train {flags}\nwriter.add_scalar('a', 1)")
    assert keeper.value("noted, writer.close()") == ([("a", 1)] * 2, None)


def test_what_a_failed_cell_took_out_of_a_container_is_not_put_back(keeper):
    keeper.run("part = []; whole = {'k': part}")
    keeper.fail("%%tpu_train --keep\nwhole.pop('k'); part.append(1); 1 / 0")
    keeper.run("%%tpu_train\ndel part")
    assert on_cores(keeper, "whole") == {}


def test_writing_a_tensor_with_the_values_that_it_has_undoes_a_failed_cell(keeper):
    keeper.run("counts = torch.zeros(2)")
    keeper.fail("%%tpu_train --keep\ncounts.add_(1); 1 / 0")
    keeper.run("counts.zero_()")
    assert on_cores(keeper, "counts.tolist()") == [0, 0]


def test_a_change_through_another_variable_leaves_a_name_that_the_cores_have_assigned(keeper):
    keeper.run("rates = first = [1]")
    keeper.fail("%%tpu_train --keep\nfirst = 'theirs'; 1 / 0")
    keeper.run("rates.append(2)")
    assert on_cores(keeper, "(rates, first)") == ([1, 2], "theirs")


def test_a_value_that_comes_back_a_cell_late_is_followed_from_then_on(keeper):
    keeper.fail("%%tpu_train --keep\nlate = [1]; 1 / 0")
    keeper.run("%%tpu_train\nlen(late)")
    keeper.fail("%%tpu_train\nlate.append(2); 1 / 0")
    assert on_cores(keeper, "late") == [1, 2] == keeper.value("late")


def test_a_part_that_the_notebook_changes_by_its_own_name_stays_out_of_its_old_holder(keeper):
    keeper.run("part = [1]; whole = {'k': part}")
    keeper.fail("%%tpu_train --keep\nwhole.pop('k'); len(part); 1 / 0")
    keeper.run("part.append(2)")
    assert on_cores(keeper, "(whole, part)") == ({}, [1, 2])
