from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic.errors import BadUsage, SetupError
from tpu_magic.setup.builds import BUILDS
from tpu_magic.setup.indexes import cpu_torch_flags, nightly_plan
from tpu_magic.setup.inspection import Installed
from tpu_magic.setup.plan import make_plan, release


def image(python, torch, vision, xla, libtpu, **others):
    packages = {"torch": torch, "torchvision": vision, "torchaudio": torch, "torch_xla": xla, "libtpu": libtpu}
    return Installed(python, {**packages, **{name.replace("_", "-"): version for name, version in others.items()}})


KAGGLE = image((3, 12), "2.8.0+cpu", "0.23.0+cpu", "2.8.0", "0.0.17", tensorflow_cpu="2.20.0", jax="0.7.2")
COLAB = image((3, 13), "2.9.0+cpu", "0.24.0+cpu", "2.9.0", "0.0.21.1", jax="0.7.2")


def having(base, **packages):
    return replace(base, packages={**base.packages, **packages})


@pytest.mark.parametrize("installed", [KAGGLE, COLAB])
def test_todays_images_need_nothing(installed):
    plan = make_plan(installed, tpu=True)
    assert (plan.install, plan.remove, plan.environment, plan.problems, plan.notes) == ({}, [], {}, [], [])


@pytest.mark.parametrize(
    ("installed", "install"),
    [
        (having(COLAB, torch="2.16.0", torchvision="0.31.0"), {"torch": "2.9.0", "torchvision": "0.24.0"}),
        (having(KAGGLE, torch_xla="2.9.0"), {"torch_xla": "2.8.1"}),
        (having(KAGGLE, libtpu="0.0.23"), {"libtpu": "0.0.17"}),
        (having(COLAB, libtpu="0.0.17"), {}),
        (having(COLAB, torch="2.9.1"), {}),
        (having(COLAB, torch="2.10.0", torch_xla="2.10.0"), {}),
        (Installed((3, 13)), {"torch": "2.9.0", "torch_xla": "2.9.0", "libtpu": "0.0.21.1"}),
        (
            Installed((3, 10), {"torch": "2.1.0", "torch_xla": "2.1.0"}),
            {"torch": "2.9.0", "torch_xla": "2.9.0", "libtpu": "0.0.21"},
        ),
    ],
)
def test_the_smallest_change(installed, install):
    assert make_plan(installed, tpu=True).install == install


def test_after_a_failed_probe_nothing_is_trusted():
    installed = replace(having(COLAB, torch="2.9.1", libtpu="0.0.17"), preset_libtpu="/x.so", preset_libtpu_exists=True)
    assert "overrides" in make_plan(installed, tpu=True).notes[-1]
    plan = make_plan(installed, tpu=True, strict=True)
    assert (plan.install, plan.environment) == ({"torch": "2.9.0", "libtpu": "0.0.21.1"}, {"TPU_LIBRARY_PATH": None})


def test_tensorflow_is_swapped_only_on_a_tpu():
    installed = having(KAGGLE, tensorflow="2.19.0")
    plan = make_plan(installed, tpu=True)
    assert (plan.remove, plan.install) == (["tensorflow"], {"tensorflow-cpu": "2.19.0"})
    assert not make_plan(installed, tpu=False).changes_packages


def test_libpython():
    plan = make_plan(replace(COLAB, libpython="/env/lib", loader_path="/a"), tpu=True)
    assert plan.environment == {"LD_LIBRARY_PATH": "/a:/env/lib"}
    assert make_plan(replace(COLAB, libpython=None), tpu=True).problems[0].code == "libpython-missing"


@pytest.mark.parametrize(
    ("installed", "wanted", "error", "said"),
    [
        (Installed((3, 12), {"torch": "2.11.0", "torch-tpu": "0.2.0"}), None, SetupError, "would break it"),
        (Installed((3, 14)), None, SetupError, "unsupported-python"),
        (Installed((3, 12), machine="darwin arm64"), None, SetupError, "darwin arm64"),
        (KAGGLE, "2.7", SetupError, "Python 3.10 to 3.11"),
        (KAGGLE, "2.4", BadUsage, "2.6.0, 2.6.1"),
    ],
)
def test_what_cannot_be_planned(installed, wanted, error, said):
    with pytest.raises(error, match=said):
        make_plan(installed, tpu=True, wanted=wanted)


TORCH = st.sampled_from(["1.13.0", "2.5.1", "2.6.0", "2.7.0", "2.8.0", "2.8.1", "2.9.0", "2.9.0.dev1", "junk"])
PACKAGES = st.fixed_dictionaries(
    {},
    optional={
        "torch": TORCH | st.sampled_from(["2.16.0", "2.9.1+cpu"]),
        "torch_xla": TORCH,
        "torchaudio": TORCH,
        "torchvision": st.sampled_from(["0.21.0", "0.23.0", "0.24.1", "0.31.0"]),
        "libtpu": st.sampled_from(["0.0.7.1", "0.0.17", "0.0.21", "0.0.21.1", "0.0.55"]),
        "libtpu-nightly": st.just("0.1.dev20240916"),
        "tensorflow": st.just("2.19.0"),
    },
)


@given(st.integers(10, 13), PACKAGES, st.sampled_from([None, "2.8", "2.8.0", "2.9"]), st.booleans())
def test_any_plan_ends_matched_and_planning_again_changes_nothing(minor, packages, wanted, strict):
    plan = make_plan(Installed((3, minor), packages), tpu=True, wanted=wanted, strict=strict)
    after = {**{name: version for name, version in packages.items() if name not in plan.remove}, **plan.install}
    (build,) = [build for build in BUILDS if build.minor == release(after["torch_xla"])[:2]]
    assert release(after["torch"])[:2] == release(after.get("torchaudio", after["torch"]))[:2] == build.minor
    assert "torchvision" not in after or release(after["torchvision"])[:2] == build.torchvision
    assert release(after["libtpu"]) <= release(build.libtpu) and (3, minor) <= build.newest_python
    assert "tensorflow" not in after and after["torch_xla"].startswith(wanted or "")
    assert not make_plan(Installed((3, minor), after), tpu=True, wanted=wanted, strict=strict).changes_packages


def test_the_cpu_index_is_used_only_where_it_answers(tmp_path, monkeypatch):
    monkeypatch.setenv("TPU_MAGIC_TORCH_INDEX", str(tmp_path))
    bare = Installed((3, 12))
    assert cpu_torch_flags(make_plan(bare, tpu=True), bare) == []
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/index.html").write_text("<html>")
    assert cpu_torch_flags(make_plan(bare, tpu=True), bare) == ["--extra-index-url", tmp_path.as_uri()]


def test_a_nightly_is_the_newest_night_that_has_both(tmp_path, monkeypatch):
    for name in ("TORCH_INDEX", "XLA_WHEELS"):
        monkeypatch.setenv(f"TPU_MAGIC_NIGHTLY_{name}", str(tmp_path))
    with pytest.raises(SetupError, match="did not answer"):
        nightly_plan(KAGGLE, tpu=True)
    (tmp_path / "torch").mkdir()
    links = (f'<a href="torch-2.17.0.dev2026120{day}%2Bcpu-cp312-cp312-x.whl">' for day in (1, 2, 3))
    (tmp_path / "torch/index.html").write_text("".join(links))
    with pytest.raises(SetupError, match="has no torch_xla.*20261203"):
        nightly_plan(KAGGLE, tpu=True)
    for day in (1, 2):
        (tmp_path / f"torch_xla-2.17.0.dev2026120{day}-cp312-cp312-linux_x86_64.whl").write_text("x")
    plan = nightly_plan(KAGGLE, tpu=True)
    assert plan.install["torch"] == "2.17.0.dev20261202" and "2.17.0.dev20261202" in plan.install["torch_xla"]
