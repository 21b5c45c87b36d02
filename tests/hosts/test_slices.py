"""The pure side of a pod: choosing nodes, their variables, what travels, and one build for all."""

from pathlib import Path

import pytest

from tpu_magic.backends.torch_tpu.environment import pod_topology, pod_variables
from tpu_magic.backends.xla.environment import worker_environment
from tpu_magic.backends.xla.profile import XlaProfile
from tpu_magic.errors import BadUsage, SetupError
from tpu_magic.hosts.host import Inspection
from tpu_magic.hosts.ray.files.code_upload import modules_under, named_files, travelling_variables
from tpu_magic.hosts.ray.host_agent import Machine
from tpu_magic.hosts.ray.install import check_alike, plan_alike
from tpu_magic.hosts.ray.slices import Node, PodRequest, candidates, runtime_variables
from tpu_magic.install.inspection import Installed
from tpu_magic.machine.chips import Chips
from tpu_magic.machine.layout import layout_for
from tpu_magic.options import SetupOptions, add_setup_flags, built
from tpu_magic.protocol.frames import Sources
from tpu_magic.protocol.job import Cell, Layout, Pod, Program

HEAD = Node("head", "10.0.0.9", {"CPU": 8})


def a_slice(name="a", topology="4x4", pod_type="v5litepod-16", workers=range(4)):
    return [Node(f"{name}{n}", f"10.0.0.{n}", {"CPU": 8, "TPU": 4}, name, n, topology, pod_type) for n in workers]


def test_whole_slices_are_taken_in_the_order_of_their_workers():
    nodes = [HEAD, *a_slice("a", workers=[0, 1, 3]), *reversed(a_slice("b"))]
    assert (
        candidates(nodes, PodRequest("", None, False))
        == candidates(nodes, PodRequest("", None, True))
        == [a_slice("b")]
    )
    assert candidates(nodes, PodRequest("", 2, True))[0] == a_slice("a")[:2]
    assert candidates([HEAD], PodRequest("", None, True)) == [[HEAD]]


@pytest.mark.parametrize(
    ("nodes", "pod_request", "said"),
    [
        ([HEAD], PodRequest("", None, False), "none is part of a TPU slice"),
        (a_slice(workers=[0, 3]), PodRequest("", None, False), "Missing: worker 1, 2"),
        (a_slice(workers=[0, 3]), PodRequest("", None, True), "Missing: worker 1, 2"),
        (a_slice(), PodRequest("", 2, False), "--hosts must be 1 or 4"),
        ([HEAD], PodRequest("", 2, True), "needs 2 hosts, and the cluster has 1"),
    ],
)
def test_a_cluster_that_cannot_serve_is_refused(nodes, pod_request, said):
    with pytest.raises((SetupError, BadUsage), match=said):
        candidates(nodes, pod_request)


@pytest.mark.parametrize(
    ("topology", "pod_type", "hosts", "bounds"),
    [("4x4", "v5litepod-16", 4, "2,2,1"), ("2x2x2", "v4-16", 2, "1,1,2"), ("16x16", "v6e-256", 64, "8,8,1")],
)
def test_torch_xla_needs_no_metadata_server(topology, pod_type, hosts, bounds):
    nodes, own = a_slice("a", topology, pod_type, range(hosts)), {"TPU_VISIBLE_CHIPS": "0", "CLOUD_TPU_TASK_ID": "0"}
    found = worker_environment({**own, **runtime_variables(nodes, 1, own)}, Layout("tpu", 4, 1, "v5e", hosts))
    assert {name: value for name, value in found.items() if "TPU" in name} == {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": pod_type,
        "TPU_WORKER_ID": "1",
        "TPU_WORKER_HOSTNAMES": ",".join(f"10.0.0.{n}" for n in range(hosts)),
        "TPU_HOST_BOUNDS": bounds,
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
    }


def test_a_hosts_own_names_win_and_one_host_alone_forgets_the_others():
    own = {"TPU_WORKER_HOSTNAMES": "w0.svc,w1.svc,w2.svc,w3.svc"}
    assert runtime_variables(a_slice(), 0, own).items() >= own.items()
    assert runtime_variables(a_slice()[2:3], 0, own)["TPU_WORKER_HOSTNAMES"] is None


def test_torch_tpu_gets_a_builder_for_every_rank():
    found = pod_variables(pod_topology("2x4", "v6e"), Pod(1, ("a", "b"), "", "", 25_000), 2)
    assert found["TORCH_TPU_SLICEBUILDER_ADDRESSES"] == "a:8471,a:8472,b:8471,b:8472"
    assert (found["WORLD_SIZE"], found["MASTER_ADDR"], found["TORCH_TPU_TOPOLOGY"]) == ("4", "a", "2,4,1")
    assert pod_topology("2x2x2", "7x") == "2,2,2,2"


def test_every_slot_belongs_to_one_host():
    layout = Layout("cpu", 2, 2, hosts=3)
    slots = {layout.slot_of(host, index): host for host in range(3) for index in range(5)}
    assert sorted(slots) == [*range(15)] and all(layout.host_of(slot) == host for slot, host in slots.items())
    assert layout.host_of(-1) == 0 and layout_for(layout, (1, 1)).cores == 3
    real = Layout("tpu", 4, 1, "v5e", 4)
    assert [layout_for(real, (count, 1)).cores for count in (1, 4, 16)] == [1, 16, 16]


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("10.0.0.2", "10.0.0.2:6379"),
        ("AUTO", "auto"),
        ("RAY://head.svc/", "ray://head.svc:10001"),
        ("'head:10001'", "ray://head:10001"),
        ("[::1]:7000", "[::1]:7000"),
    ],
)
def test_an_address_is_taken_as_it_is_typed(typed, meant):
    assert built("", add_setup_flags).parse_args(["--ray", typed.strip("'")]).ray == meant


@pytest.mark.parametrize("typed", ["http://head:8265", "head:8265", "head:99999", "local", "a b"])
def test_what_is_no_clusters_address_is_refused(typed):
    with pytest.raises(BadUsage, match="address"):
        built("", add_setup_flags).parse_args(["--ray", typed])


def machine(python="3.11.7", ray="2.61.0", chips=4, **packages):
    installed = Installed((3, 11), packages or {"torch": "2.9.0", "torch_xla": "2.9.0"})
    return Machine("10.0.0.1", python, ray, Inspection(installed, Chips("v5e", chips, ()), None, None))


@pytest.mark.parametrize(
    ("odd", "said"),
    [({"python": "3.11.9"}, "Python 3.11.9"), ({"ray": "2.60.0"}, "Ray 2.60.0"), ({"chips": 3}, "3 chips")],
)
def test_a_host_that_differs_is_named(odd, said):
    with pytest.raises(SetupError, match=rf"host 1 \(10.0.0.1\) has {said}"):
        check_alike([machine(), machine(**odd), machine()], tpu=True)


def test_hosts_with_other_builds_get_the_newest():
    machines = [machine(torch="2.8.0", torch_xla="2.8.1", torchvision="0.23.0"), machine(), machine(numpy="2")]
    older, newest, bare = plan_alike(XlaProfile(), SetupOptions(), machines, tpu=False)
    assert older.install == {"torch": "2.9.0", "torch_xla": "2.9.0", "torchvision": "0.24.0"}
    assert not newest.install and bare.install == {"torch": "2.9.0", "torch_xla": "2.9.0"}


def test_only_the_notebooks_own_variables_travel():
    at_start = {"HOME": "/home/me", "SHELL": "sh", "XLA_FLAGS": "-x", "TPU_WORKER_ID": "0"}
    now = {**at_start, "HOME": "/", "LR": "1", "TPU_LIBRARY_PATH": "/here", "TPU_MAGIC_COLLECTIVES": "eager"}
    assert set(travelling_variables(now, at_start)) == {"XLA_FLAGS", "LR", "TPU_MAGIC_COLLECTIVES"}


def test_modules_and_named_files_are_found_and_data_sets_are_not_searched(tmp_path):
    names = (
        "a.py src/deep/b.py pkg/__init__.py pkg/c.yaml env/pyvenv.cfg env/d.py .git/e.py data/train/cat/a/f.py t.csv"
    )
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = {str(Path(path).relative_to(tmp_path)) for path in modules_under(str(tmp_path))}
    assert found == {"a.py", "src/deep/b.py", "pkg/__init__.py", "pkg/c.yaml"}
    source = "read('./t.csv', '.', '..', '/etc/passwd', 'missing', '\\0')"
    cell = Cell(Program("", "", ["s.py", "--data=data"]), Sources({"": ("", source)}))
    assert named_files(cell, str(tmp_path), []) == ([f"{tmp_path}/t.csv", f"{tmp_path}/data/train/cat/a/f.py"], [])


@pytest.mark.parametrize("resource", [4, 8])
def test_a_7x_slice_has_its_hosts_whether_ray_counts_chips_or_devices(resource):
    nodes = [Node(f"n{n}", f"10.0.0.{n}", {"TPU": resource}, "a", n, "2x2x4", "v7x-32") for n in range(4)]
    assert candidates(nodes, PodRequest("auto", None, False)) == [nodes]
    with pytest.raises(SetupError, match="has 4 hosts, and 2 are in"):
        candidates(nodes[:2], PodRequest("auto", None, False))
