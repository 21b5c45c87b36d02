"""Which control group is ours, on made-up trees."""

import pytest

from tpu_magic.machine.memory import MemoryGauge
from tpu_magic.protocol.snapshot import Memory

V2 = "30 25 0:26 {} {} rw,nosuid shared:4 - cgroup2 cgroup rw\n"
V1 = "31 25 0:27 {} /sys/fs/cgroup/{controller} rw - cgroup cgroup rw,{controller}\n"
MACHINE = {"proc/meminfo": "MemTotal: 99 kB\nMemFree: 1 kB\nMemAvailable: 50 kB", "proc/vmstat": "oom_kill 8"}
COLAB = "0::/../../jupyter-children"


def group(folder, limit=1000, kills=3):
    files = {"max": limit, "current": 900, "stat": "inactive_file 200\nshmem 50", "events": f"oom_kill {kills}"}
    return {f"{folder}/memory.{name}": text for name, text in files.items()}


def gauge(root, own, mounts, files):
    for name, text in {**MACHINE, "proc/self/cgroup": own, "proc/self/mountinfo": mounts, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return MemoryGauge(root).read(), MemoryGauge(root).kills()


OUTER = group("sys/fs/cgroup", limit=950, kills=0)
TREES = {
    "v2, limited by a parent": (
        "0::/a/b",
        V2.format("/", "/sys/fs/cgroup"),
        {"sys/fs/cgroup/a/b/memory.max": "max", **group("sys/fs/cgroup/a")},
    ),
    "v1, of which a container sees its own group": (
        "5:cpu:/docker/x\n4:memory:/docker/x\n0::/",
        V1.format("/docker/x", controller="cpu") + V1.format("/docker/x", controller="memory"),
        {
            "sys/fs/cgroup/memory/memory.limit_in_bytes": 1000,
            "sys/fs/cgroup/memory/memory.usage_in_bytes": 900,
            "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 200",
            "sys/fs/cgroup/memory/memory.oom_control": "oom_kill 3",
        },
    ),
    "Colab, with our group mounted": (
        COLAB,
        V2.format("/", "/sys/fs/cgroup") + V2.format("/../../jupyter-children", "/var/colab/cgroup/jupyter-children"),
        {**OUTER, **group("var/colab/cgroup/jupyter-children")},
    ),
    "Colab, with its parent mounted": (
        COLAB,
        V2.format("/", "/sys/fs/cgroup") + V2.format("/../..", "/var/colab/cgroup"),
        {**OUTER, **group("var/colab/cgroup/jupyter-children")},
    ),
}


@pytest.mark.parametrize("name", TREES)
def test_the_limit_and_the_kills_are_those_of_our_own_group(tmp_path, name):
    assert gauge(tmp_path, *TREES[name]) == (Memory(1000, 300), 3)


@pytest.mark.parametrize(("own", "mounted"), [(COLAB, "/"), (COLAB, "/.."), ("0::/ab", "/a")])
def test_a_group_that_does_not_hold_us_is_never_read(tmp_path, own, mounted):
    assert gauge(tmp_path, own, V2.format(mounted, "/sys/fs/cgroup"), OUTER) == (Memory(99 * 1024, 50 * 1024), 8)
