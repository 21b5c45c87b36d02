"""Colab's and Kaggle's Secrets reach the cores, and no file."""

import json

import pytest
from harness import ROOT

# None has the form of a token, and the cells give them names that say nothing.
VAULT = {"HF_TOKEN": "quartz-meadow", "EARLY": "copper lantern é", "LATE": "velvet-anchor"}
PLATFORMS = {
    "colab": "from google.colab import userdata\nos.environ['COLAB_RELEASE_TAG'] = 'x'\nfetch = userdata.get",
    "kaggle": "from kaggle_secrets import UserSecretsClient\nfetch = UserSecretsClient().get_secret",
}


@pytest.fixture
def kernel(keeper):
    fill(keeper, **VAULT)
    keeper.run(f"""
sys.path.append({str(ROOT / "tests/platform_secrets")!r})
os.environ.pop("HF_TOKEN", None)
__import__("tpu_magic.run.platform_secrets").run.platform_secrets._refused.clear()
""")
    yield keeper
    keeper.run("sys.path.remove(next(entry for entry in sys.path if entry.endswith('platform_secrets')))")


def fill(kernel, **secrets):
    (kernel.directory / "vault.json").write_text(json.dumps(secrets))


def leaks(kernel):
    files = [path for path in kernel.directory.rglob("*") if path.is_file() and path.name != "vault.json"]
    return [(path.name, name) for path in files for name in VAULT if VAULT[name][:10].encode() in path.read_bytes()]


@pytest.mark.parametrize("platform", PLATFORMS)
def test_a_secret_reaches_cores_threads_and_loader_workers_and_no_file(kernel, platform):
    kernel.run(f"{PLATFORMS[platform]}\na = fetch('EARLY')")
    cell = kernel.run("""%%tpu_train
from concurrent.futures import ThreadPoolExecutor
b = next(iter(DataLoader([0], collate_fn=lambda _: fetch("LATE"), num_workers=1)))
c = tpu.gather(ThreadPoolExecutor().submit(fetch, "LATE").result())
d = a + "!"
print(a, b, "are in the log")
""")
    assert kernel.value("b, c, d") == (VAULT["LATE"], [VAULT["LATE"]] * 2, VAULT["EARLY"] + "!")
    kernel.fail("%%tpu_train\nx = fetch('HF_TOKEN')\nraise ValueError(x + a)")
    kernel.run("%tpu_runs --export report.ipynb --with-output")
    assert leaks(kernel) == [] and "are in the log" in cell.stdout
    assert any("[masked] are in" in log.read_text() for log in kernel.directory.rglob("core-0.log"))


def test_colabs_own_error_is_raised_and_kept_cores_find_a_secret_that_is_added_later(kernel):
    kernel.run(PLATFORMS["colab"])
    cell = """%%tpu_train --keep
try:
    found = userdata.get("NEW")
except userdata.SecretNotFoundError as error:
    found = str(error)
"""
    kernel.run(cell)
    assert kernel.value("found, asked_for") == ("Secret NEW does not exist.", ["NEW"])
    fill(kernel, NEW="added")
    kernel.run(cell)
    assert kernel.value("found") == "added"


HUB = """%%tpu_train
from huggingface_hub.utils import build_hf_headers
header = build_hf_headers().get("authorization")
print(header)
"""


def test_the_hub_gets_colabs_token_only_on_colab_and_only_if_it_has_no_other(kernel):
    kernel.run("asked_for = []")
    kernel.run(HUB)
    assert kernel.value("header") is None
    kernel.run(PLATFORMS["colab"])
    kernel.run("%%tpu_train\nimport huggingface_hub")
    assert kernel.value("asked_for") == []
    kernel.run(HUB)
    assert kernel.value("header, asked_for") == ("Bearer quartz-meadow", ["HF_TOKEN"]) and leaks(kernel) == []
    kernel.run("def in_an_item(_): return __import__('huggingface_hub').get_token()")
    kernel.run("found = __import__('tpu_magic').map(in_an_item, [1, 2])")
    assert kernel.value("found") == ["quartz-meadow"] * 2 and leaks(kernel) == []
    kernel.run(HUB.replace("header =", "os.environ['HF_TOKEN'] = 'the-own-one'\nheader ="))
    assert kernel.value("header") == "Bearer the-own-one"


def test_the_hub_goes_on_without_a_token_and_asks_only_once_for_one_that_is_refused(kernel):
    kernel.run(PLATFORMS["colab"])
    for secrets in ({}, {"HF_TOKEN": None}, {"HF_TOKEN": None}):
        fill(kernel, **secrets)
        kernel.run(HUB)
        assert kernel.value("header") is None
    assert kernel.value("asked_for") == ["HF_TOKEN"] * 2
