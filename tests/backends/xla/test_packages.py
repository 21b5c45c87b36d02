from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_magic.backends.xla.nightly import nightly_plan
from tpu_magic.backends.xla.packages import BUILDS, check_backend, describe_swap, make_plan, may_replace
from tpu_magic.errors import BadUsage, SetupError
from tpu_magic.install.indexes import cpu_torch_flags
from tpu_magic.install.inspection import Installed
from tpu_magic.install.plan import release
from tpu_magic.options import SetupOptions


def image(python, torch, vision, xla, libtpu, **others):
    packages = {"torch": torch, "torchvision": vision, "torchaudio": torch, "torch_xla": xla, "libtpu": libtpu}
    return Installed(python, {**packages, **{name.replace("_", "-"): version for name, version in others.items()}})


KAGGLE = image((3, 12), "2.8.0+cpu", "0.23.0+cpu", "2.8.0", "0.0.17", tensorflow_cpu="2.20.0", jax="0.7.2")
KAGGLE = replace(KAGGLE, platform="Kaggle", packages={**KAGGLE.packages, "tensorflow": "2.20.0"})
NEW_COLAB = Installed(
    (3, 13),
    {
        **{"torch": "2.14.1+cpu", "torchvision": "0.29.1+cpu", "torchcodec": "0.17.0+cpu", "torch-tpu": "0.2.0"},
        **{"libtpu": "0.0.50", "jax": "0.11.2", "jaxlib": "0.11.2"},
    },
    platform="Colab",
)
COLAB = image((3, 13), "2.9.0+cpu", "0.24.0+cpu", "2.9.0", "0.0.21.1", jax="0.7.2", torchcodec="0.8.0")


def having(base, **packages):
    return replace(base, packages={**base.packages, **packages})


@pytest.mark.parametrize("installed", [KAGGLE, COLAB])
def test_todays_images_need_nothing(installed):
    plan = make_plan(installed, tpu=True, may_replace=True)
    assert (plan.install, plan.remove, plan.environment, plan.problems, plan.notes) == ({}, [], {}, [], [])


def planned(installed, **flags):
    options = SetupOptions(**flags)
    check_backend(options, installed)
    return make_plan(installed, tpu=True, wanted=options.version, may_replace=may_replace(options, installed))


@pytest.mark.parametrize(
    ("platform", "flags"),
    [("Colab", {}), ("Kaggle", {}), ("other", {"backend": "xla"}), ("other", {"version": "2.9"})],
)
def test_torch_tpu_is_swapped_with_all_that_is_tied_to_it(platform, flags):
    plan = planned(replace(having(NEW_COLAB, torchaudio="2.11.1"), platform=platform), **flags)
    assert plan.remove == ["torch-tpu"] and plan.install == {
        **dict.fromkeys(("torch", "torch_xla", "torchaudio"), "2.9.0"),
        **{"torchvision": "0.24.0", "torchcodec": "0.8.0", "libtpu": "0.0.21.1", "jax": "0.7.1", "jaxlib": "0.7.1"},
    }


def test_the_swap_is_told_in_one_line_with_the_way_back():
    line = describe_swap(planned(NEW_COLAB), NEW_COLAB, "https://cpu.example")
    assert "\n" not in line and all(f"{name}=={had} " in line for name, had in NEW_COLAB.packages.items())
    assert "torch 2.14.1+cpu → 2.9.0" in line and "--extra-index-url https://cpu.example`" in line


def test_torch_tpu_beside_a_matched_set_goes_only_where_that_is_allowed():
    both = having(COLAB, **{"torch-tpu": "0.2.0"})
    kept, removed = planned(both), planned(replace(both, platform="Colab"))
    assert (kept.changes_packages, kept.environment) == (False, {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
    assert (removed.remove, removed.install, removed.is_essential) == (["torch-tpu"], {}, True)


@pytest.mark.parametrize(
    ("installed", "flags", "error", "said"),
    [
        (replace(NEW_COLAB, platform="other"), {}, SetupError, "nothing was changed.*\n.*--backend xla"),
    ],
)
def test_a_backend_that_cannot_be_had_is_refused(installed, flags, error, said):
    with pytest.raises(error, match=said):
        planned(installed, **flags)


def test_a_jax_that_is_too_new_goes_back_only_where_that_is_allowed():
    upgraded = having(COLAB, libtpu="0.0.48", jax="0.11.2")
    assert planned(upgraded).install == {"libtpu": "0.0.21.1"}
    assert planned(upgraded, backend="xla").install["jax"] == "0.7.1"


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


def test_tensorflow_is_swapped_only_on_a_tpu_and_on_kaggle_only_after_a_failed_probe():
    assert make_plan(KAGGLE, tpu=True, strict=True).remove == ["tensorflow"]
    installed = having(COLAB, tensorflow="2.19.0")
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
        "torch-tpu": st.just("0.2.0"),
        "torchcodec": st.sampled_from(["0.2.1", "0.5", "0.7.0", "0.9.0", "0.17.0+cpu"]),
        "jax": st.sampled_from(["0.4.38", "0.7.2", "0.11.2"]),
    },
)


@given(st.integers(10, 13), PACKAGES, st.sampled_from([None, "2.8", "2.8.0", "2.9"]), st.booleans())
def test_any_plan_ends_matched_and_planning_again_changes_nothing(minor, packages, wanted, strict):
    plan = make_plan(Installed((3, minor), packages), tpu=True, wanted=wanted, strict=strict, may_replace=True)
    after = {**{name: version for name, version in packages.items() if name not in plan.remove}, **plan.install}
    (build,) = [build for build in BUILDS if build.minor == release(after["torch_xla"])[:2]]
    assert release(after["torch"])[:2] == release(after.get("torchaudio", after["torch"]))[:2] == build.minor
    assert "torchvision" not in after or release(after["torchvision"])[:2] == build.torchvision
    assert release(after["libtpu"]) <= release(build.libtpu) and (3, minor) <= build.newest_python
    assert release(after.get("torchcodec", build.torchcodec[0]))[:2] in [release(v)[:2] for v in build.torchcodec]
    assert "libtpu" not in plan.install or release(after.get("jax")) <= release(build.newest_jax)
    assert not after.keys() & {"tensorflow", "torch-tpu"} and after["torch_xla"].startswith(wanted or "")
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


@pytest.mark.parametrize(("python", "pin", "sibling"), [(12, "0.0.21", "0.0.21.1"), (13, "0.0.21.1", "0.0.21")])
def test_kaggles_new_image_gets_a_whole_set_with_either_libtpu(python, pin, sibling):
    packages = {"torch": "2.11.0+cpu", "torchvision": "0.26.0+cpu", "torchaudio": "2.11.0+cpu", "libtpu": "0.0.50"}
    plan = planned(Installed((3, python), packages, platform="Kaggle"))
    matched = {"torch": "2.9.0", "torch_xla": "2.9.0", "torchvision": "0.24.0", "torchaudio": "2.9.0", "libtpu": pin}
    assert (plan.install, plan.alternatives) == (matched, {"libtpu": sibling})
    after = make_plan(Installed((3, python), {**matched, "libtpu": sibling}), tpu=True, strict=True)
    assert (after.changes_packages, after.notes) == (False, [])
