import collections
import functools
import random
import string
import subprocess
import types

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic.ipython.saved_variables import restore_variables, save_variables
from tpu_magic.masking import Masker
from tpu_magic.record.logs import Logs
from tpu_magic.transfer.secret_filter import SecretFilter
from tpu_magic.transfer.secret_search import find_secrets

FORMS = [
    "run --hub_token {0} --epochs 3",
    "run --wandb-key={0}",
    "connect(pwd='{0}')",
    'DB_PASSWORD = "{0} and {0}"',
    "password: {0}",
    "{{'api_key': '{0}'}}",
    "os.environ['KAGGLE_KEY'] = '{0}'",
    "https://me:{0}@example.org",
]


def made_up(draw, length=14):
    return "".join(draw.choices(string.ascii_letters, k=length))


@given(st.sampled_from(FORMS), st.randoms(use_true_random=True), st.integers(4, 40))
def test_each_form_is_masked(form, draw, length):
    assert (secret := "x" + made_up(draw, length)) not in Masker()(f"before\n{form.format(secret)}\nafter")


@pytest.mark.parametrize(
    "text",
    [
        "def login(password: str, token=None):\n    if not password: raise ValueError\n    pass",
        "tokenizer(text, pad_token='[PAD]', max_new_tokens=12)\npwd = os.getcwd()",
        "python train.py --num_tokens 512 --epochs 3  # author = 'somebody else'",
        "sorted(rows, key=len); passes = 3; bypass = 'anything at all'",
    ],
)
def test_ordinary_code_is_left_alone(text):
    assert Masker()(text) == text


@given(st.integers(1, 30), st.booleans())
def test_a_secret_that_comes_in_pieces_or_is_known_late_leaves_the_log(tmp_path_factory, size, is_known):
    folder, masker = tmp_path_factory.mktemp("logs"), Masker(["mot de passe é"] if is_known else [])
    logs, data = Logs(folder, masker), "it is mot de passe é\n".encode() + b"\xff"
    for start in range(0, len(data), size):
        logs.add("core-0", data[start : start + size])
        logs.flush(is_final=False)
    masker.add(["mot de passe é"])
    logs.flush(is_final=True)
    assert (folder / "core-0.log").read_bytes() == b"it is [masked]\n\xff"


@pytest.mark.parametrize("seed", range(2))
def test_no_channel_takes_a_secret_to_the_record_or_the_export(kernel, seed):
    draw = random.Random(seed)
    s = [made_up(draw, draw.randint(8, 30)) + draw.choice(["", " \\ é", "/+=", '"!']) for _ in range(9)]
    (kernel.directory / "vault").write_text("\n".join(s))
    (kernel.directory / "job.py").write_text("import sys\nprint(sys.argv[2])\nraise ValueError(sys.argv[3][12:])")
    kernel.run("""import shlex, tpu_magic
vault = lambda at: open("vault").read().split("\\n")[at]
os.environ["MY_API_KEY"], hub_token, config = vault(0), vault(1), {"db_password": vault(2)}
def work(passphrase):
    print(passphrase)
    raise KeyError(passphrase)""")
    kernel.fail(f"""%%tpu_train
os.environ["LATE_SECRET"], auth = vault(3), vault(4)
def connect(pwd={s[5]!r}):
    raise ValueError(" ".join([pwd, hub_token, auth]))
print(os.environ["MY_API_KEY"], hub_token, config, os.environ["LATE_SECRET"], auth, "patient zero".title())
copy, settings = os.environ["MY_API_KEY"], dict(config)
tpu.log(**{{hub_token: 1}})
connect()
""")
    kernel.run("%tpu_runs --export plain.ipynb\n%tpu_runs --export 1.ipynb --with-output\n%tpu_runs --restore copy")
    assert kernel.value("copy") == s[0]
    kernel.run("line = shlex.join(['job.py', '--hub_token', vault(6), '--wandb-key=' + vault(7)])")
    kernel.fail("get_ipython().run_line_magic('tpu_run', line)")
    kernel.run("%tpu_runs --export 2.ipynb --with-output")
    assert kernel.attempt("tpu_magic.call(work, vault(8))").ename == "KeyError"
    kernel.run("%tpu_runs --export 3.ipynb --with-output")
    files = [*kernel.directory.glob("*.ipynb"), *kernel.directory.glob(".tpu_magic/**/*")]
    stored = {path.name + path.parent.name: path.read_bytes() for path in files if path.is_file()}
    assert [(at, name) for at in range(9) for name, data in stored.items() if s[at][:8].encode() in data] == []
    plain, full = ((kernel.directory / name).read_text() for name in ("plain.ipynb", "1.ipynb"))
    assert "Patient Zero" not in plain and "[masked] Patient Zero" in full


@pytest.mark.parametrize("home", ["", "."])
def test_git_sees_nothing_of_ours(kernel, home):
    subprocess.run(["git", "init", "-q"], cwd=kernel.directory, check=True)
    (kernel.directory / "mine.py").touch()
    kernel.run(f"os.environ['TPU_MAGIC_HOME'] = {home!r}")
    kernel.run("%%tpu_train --name a\ntpu.checkpoint(1)")
    assert subprocess.check_output(["git", "status", "--porcelain"], cwd=kernel.directory) == b"?? mine.py\n"


def files_with(kernel, secret):
    forms = [secret.encode(), secret.encode("utf-32-le")]
    files = (path for path in kernel.directory.rglob("*") if path.is_file() and path.name != "vault")
    return [path.name for path in files if any(form in path.read_bytes() for form in forms)]


SECRET = "qZ7vTn3kLw9xRb"
HOLDERS = f"""
HF_TOKEN = open("vault").read()
class CFG: lr, hub = 0.1, HF_TOKEN
def by_default(value=HF_TOKEN): return value
def in_the_code(api_key="{SECRET}"): return api_key
class Net(nn.Linear): key = HF_TOKEN
config = {{"lr": 0.1, "hub": {{"address": f"Bearer {{HF_TOKEN}}"}}, "texts": np.array([HF_TOKEN])}}
"""
USING = """%%tpu_train --name a
model, config["lr"], CFG.lr, made = Net(1, 1), config["lr"] * 2, 0.2, [by_default(), in_the_code().encode()]
table = np.array([HF_TOKEN] * 9000)
for epoch in tpu.epochs(EPOCHS, model=model, hub=config["hub"]):
    made.append(CFG.hub)
"""
ALL_BACK = "{CFG.hub, model.key, config['hub']['address'][7:], made[0], made[1].decode(), made[2], str(table[-1])}"


def test_no_result_or_checkpoint_has_a_secret_and_the_notebook_has_them_all(kernel, new_kernel):
    (kernel.directory / "vault").write_text(SECRET)
    kernel.run(HOLDERS)
    for epochs in ("1", "2"):
        kernel.run(USING.replace("EPOCHS", epochs))
        assert kernel.value(ALL_BACK) == {SECRET} and files_with(kernel, SECRET) == []
    other, run = new_kernel(), kernel.last("run.id")
    assert "asterisks in place of: HF_TOKEN" in other.run(f"%tpu_runs {run} --restore").stdout
    assert other.value("made[0], config['lr']") == ("*" * len(SECRET), 0.4)
    other.run(f"HF_TOKEN = open('vault').read()\n%tpu_runs {run} --restore made,table")
    assert other.value("made[0], str(table[0])") == (SECRET, SECRET)


def test_an_ordinary_word_under_a_doubtful_name_is_stored_as_it_is(kernel):
    kernel.run("sort_key, token, mask_token = 'weight', 'Washington', '[MASK]'")
    kernel.run("%%tpu_train\nmodel, words = nn.Linear(1, 1), [sort_key, token, mask_token]")
    assert kernel.last("run.results.manifest.gaps") == []


def test_saved_variables_have_no_secret(tmp_path):
    variables = {"HF_TOKEN": SECRET, "config": {"lr": 1, "hub": SECRET}}
    carried = save_variables(path := tmp_path / "a.variables", variables, (), SecretFilter(find_secrets(variables, [])))
    assert list(carried.left) == ["HF_TOKEN"] and SECRET.encode() not in path.read_bytes()
    assert restore_variables(path, restored := {}).masked == ["config"] and restored["config"]["lr"] == 1


@pytest.mark.parametrize(
    ("variables", "source"),
    [
        ({"cfg": {"hub": [{"token": SECRET}]}}, ""),
        ({"API_KEY": SECRET.encode()}, ""),
        ({"args": types.SimpleNamespace(hub=collections.namedtuple("Hub", "password")(SECRET))}, ""),
        ({"login": functools.partial(print, api_key=SECRET)}, ""),
        ({"value": SECRET}, "value = UserSecretsClient().get_secret('HF')"),
    ],
)
def test_a_secret_is_found_wherever_it_lies(variables, source):
    assert list(find_secrets(variables, [source])) == [SECRET]


def test_a_kernel_that_is_killed_leaves_no_secret_in_a_log(new_kernel):
    kernel, by_form = new_kernel(), "hf_" + "aB3" * 11
    (kernel.directory / "vault").write_text(f"{SECRET} {by_form}")
    kernel.run("%tpu_setup --device cpu --cores 1")
    kernel.start("""%%tpu_train
import time
def work():
    cfg = {"hub": {"token": open("vault").read().split()[0]}}
    print(cfg["hub"]["token"], open("vault").read().split()[1], "the end")
    time.sleep(999)
work()
""")
    kernel.until(lambda: files_with(kernel, "[masked] [masked] the end") or files_with(kernel, SECRET))
    kernel.manager.signal_kernel(9)
    assert files_with(kernel, SECRET) + files_with(kernel, by_form) == []
