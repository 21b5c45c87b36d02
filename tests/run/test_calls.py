"""`tpu_magic.call` and `runs`, and a magic that a function runs."""

import subprocess
import sys

import pytest
from harness import TAG, clean_environment, tagged, until


@pytest.fixture(autouse=True)
def imported(kernel):
    kernel.run("import tpu_magic\nfrom tpu_magic import tpu")


def test_it_returns_core_0s_value_and_trains_a_given_model_in_place(kernel):
    kernel.run("""
def train(model, rate):
    optimizer = torch.optim.SGD(tpu.replicate(model).parameters(), rate)
    model.bias.sum().backward()
    tpu.step(optimizer)
    return model, tpu.gather(tpu.rank), model.bias * 1
own, return_value, names = nn.Linear(1, 1), "mine", set(globals())
before = own.bias.item()
model, ranks, bias = tpu_magic.call(train, own, 2, cores=3, name="a", hang_timeout="5m", seed=0, start_over=True)
""")
    assert kernel.value("model is own, ranks, round(before - own.bias.item(), 4), bias.is_cpu") == (
        True,
        [0, 1, 2],
        2,
        True,
    )
    assert kernel.value("return_value, [name for name in globals() if name.startswith(('_arg', '_fun'))]") == (
        "mine",
        [],
    )
    assert kernel.last("run.name, run.status, run.warnings") == ("a", "succeeded", [])


def test_the_functions_own_exception_is_raised_as_itself(kernel):
    kernel.run("""
class Diverged(Exception):
    def __init__(self, step, loss):
        super().__init__(f"at {step}")
        self.loss = loss
def train(error):
    if tpu.rank == 1:
        raise Diverged(3, torch.ones(1).to(tpu.device)) if error is None else error
def caught(*args):
    try:
        tpu_magic.call(*args)
    except Exception as error:
        return error
own, missing = caught(train, None), caught(open, "nowhere")
crash, lock = caught(lambda: os._exit(3)), caught(threading.Lock)
""")
    assert kernel.value("type(own) is Diverged, str(own), own.loss.tolist()") == (True, "at 3", [1])
    assert kernel.value("own.__cause__.diagnosis.cores, 'raise Diverged' in str(own.__cause__)") == ([1], True)
    assert kernel.value("type(missing).__name__, missing.filename") == ("FileNotFoundError", "nowhere")
    assert kernel.value("crash.diagnosis.code, lock.diagnosis.code") == ("core-crashed", "results-left")


@pytest.mark.parametrize(
    ("call", "said"),
    [
        ("call(3)", "must be the function itself"),
        ("call(lambda a: a)", "missing a required argument: 'a'"),
        ("call(print, retrys=2)", "Did you mean `retries`?"),
        ("call(print, time_limit='soon')", "--time-limit"),
        ("call(lambda lock=threading.Lock(): 1)", "The function cannot be sent"),
        ("call(print, 1, threading.Lock())", "Argument 2 cannot be sent"),
        ("map(print, [1, threading.Lock()])", "Item 1 cannot be sent"),
        ("map(print, iter(int, 1))", "at most 10,000 items"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(kernel, call, said):
    cell = kernel.attempt(f"tpu_magic.{call}")
    assert said in cell.traceback and not cell.displays


def test_a_study_prunes_by_what_the_cores_report(kernel):
    pytest.importorskip("optuna")
    kernel.run("""import optuna
def train(trial):
    rates = tpu.gather(trial.suggest_float("rate", 0, 1))
    trial.set_user_attr("rates", rates)
    for epoch in range(2):
        trial.report(torch.tensor(float(trial.number)).to(tpu.device), epoch)
        if trial.should_prune():
            raise optuna.TrialPruned
    return 0.5
study = optuna.create_study(pruner=optuna.pruners.MedianPruner(1), sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(lambda trial: tpu_magic.call(train, trial), n_trials=2)
""")
    states = kernel.value("[(t.state.name, t.intermediate_values) for t in study.trials]")
    assert states == [("COMPLETE", {0: 0, 1: 0}), ("PRUNED", {0: 1})]
    (first, firsts), (second, seconds) = kernel.value(
        "[(t.params['rate'], t.user_attrs['rates']) for t in study.trials]"
    )
    assert (firsts, seconds) == ([first] * 2, [second] * 2) and first != second
    assert kernel.value("[run.warnings for run in tpu_magic.runs()]") == [[], []]


def test_cores_that_ask_a_trial_for_different_things_do_not_get_each_others(kernel):
    pytest.importorskip("optuna")
    kernel.run("import optuna\ntrial = optuna.create_study().ask()")
    _, found = kernel.fail('%%tpu_train --on-hang stop\ntrial.suggest_float("ab"[tpu.rank], 0, 1)')
    assert found.code == "collective-mismatch" and "core 1 called trial.suggest of 'b'" in found.message


def test_runs_are_listed_newest_first_with_their_results(kernel):
    assert kernel.value("tpu_magic.runs()") == []
    kernel.run("%%tpu_train --mode cores --name first\ntpu.log(a=2)\nx = 5")
    kernel.fail("%%tpu_train --mode cores\n1 / 0")
    kernel.run("new, old = tpu_magic.runs()")
    assert kernel.value("new is tpu_magic.last_run(), new.status") == (True, "failed")
    assert kernel.value("old.name, old.metrics, old.results['x'], len(old.cores)") == ("first", {"a": [(0, 2)]}, 5, 2)


def test_a_cell_gets_the_variables_of_the_function_that_runs_it(kernel):
    kernel.run("""lr = fold = model = 1
def sweep(lr, fold):
    model = nn.Linear(1, 1)
    get_ipython().run_cell_magic("tpu_train", "--name h{fold}", "score = lr; nn.init.ones_(tpu.replicate(model).bias)")
    return model.bias.item()
bias = sweep(2, 3)""")
    assert kernel.value("score, bias, lr, model") == (2, 1, 1, 1) and kernel.last("run.name") == "h3"
    kernel.run(
        "def helper(): return lr\ndef unclear(lr): get_ipython().run_cell_magic('tpu_train', '', 'lr + helper()')"
    )
    assert "rename one of the two" in kernel.fail("unclear(2)")[1].fix


@pytest.mark.heavy
def test_from_a_plain_program(tmp_path):
    code = """import tpu_magic
SCALE = 2
def work(n): return n * SCALE * tpu_magic.tpu.world_size
print(tpu_magic.call(work, 5, cores=2), tpu_magic.map(work, [1, 2], cores=2))"""
    environment = clean_environment(**{TAG: str(tmp_path)})
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout.endswith("20 [2, 4]\n"), done.stderr
    until(lambda: not tagged(str(tmp_path)), "its processes to end")
