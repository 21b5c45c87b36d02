import json
import subprocess
import sys

import pytest
from harness import clean_environment

from tpu_magic.backends.xla.environment import one_chip, worker_environment
from tpu_magic.protocol.job import Layout

V5E = Layout("tpu", 8, 1, "v5e")
DEFAULTS = {"TORCH_WARM_POOL": "0", "USE_TF": "0", "USE_FLAX": "0"}
BARRIER = "--xla_tpu_use_enhanced_launch_barrier"


def test_inherited_topology_is_cleaned():
    inherited = {
        "TPU_PROCESS_ADDRESSES": "local",
        "CLOUD_TPU_TASK_ID": "0",
        "TPU_PROCESS_BOUNDS": "1,1,1",
        "TPU_VISIBLE_CHIPS": "0",
        "XRT_TPU_CONFIG": "x",
        "PJRT_DEVICE": "CPU",
        "TPU_WORKER_HOSTNAMES": "WARNING: could not determine",
        "TPU_SKIP_MDS_QUERY": "1",
        "MINE": "kept",
    }
    assert worker_environment(inherited, V5E) == {
        "PJRT_DEVICE": "TPU",
        **DEFAULTS,
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": "v5litepod-8",
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_HOST_BOUNDS": "1,1,1",
        "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1",
        "MINE": "kept",
    }
    assert worker_environment({}, V5E) == {"PJRT_DEVICE": "TPU", **DEFAULTS}


@pytest.mark.parametrize(
    ("flags", "kept"),
    [
        (f" {BARRIER}=true", None),
        (f"--mine=1 {BARRIER}=true --also=2", "--mine=1 --also=2"),
        (f"{BARRIER} --mine=1", "--mine=1"),
        (f"{BARRIER}=false", f"{BARRIER}=false"),
    ],
)
def test_what_importing_jax_has_set_does_not_reach_the_workers(flags, kept):
    environment = worker_environment({"LIBTPU_INIT_ARGS": flags, "TPU_ML_PLATFORM": "JAX"}, V5E)
    assert environment.get("LIBTPU_INIT_ARGS") == kept and "TPU_ML_PLATFORM" not in environment


@pytest.mark.heavy
def test_an_item_of_a_map_keeps_its_chip_through_torch_xlas_own_start():
    code = """import json, os
from torch_xla._internal import tpu
tpu.configure_one_chip_topology()
print(json.dumps(dict(os.environ)))"""
    done = subprocess.run([sys.executable, "-c", code], env=clean_environment(**one_chip(3)), capture_output=True)
    seen = json.loads(done.stdout)
    assert (seen["TPU_VISIBLE_CHIPS"], seen["TPU_PROCESS_BOUNDS"], seen["CLOUD_TPU_TASK_ID"]) == ("3", "1,1,1", "0")
    assert (
        seen["TPU_PROCESS_ADDRESSES"] == f"localhost:{seen['TPU_PROCESS_PORT']}" != one_chip(2)["TPU_PROCESS_ADDRESSES"]
    )


def test_a_container_with_some_of_the_chips_describes_only_those():
    of_the_host = {"TPU_ACCELERATOR_TYPE": "v5litepod-8", "TPU_CHIPS_PER_HOST_BOUNDS": "2,4,1"}
    environment = worker_environment(of_the_host, Layout("tpu", 4, 1, "v5e", is_part_of_a_host=True))
    assert [environment[name] for name in (*of_the_host, "TPU_SKIP_MDS_QUERY")] == ["v5litepod-4", "2,2,1", "1"]
