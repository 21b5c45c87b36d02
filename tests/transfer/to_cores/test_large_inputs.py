"""The cores share one copy of a large input, and the notebook's own memory is never touched."""

import psutil
import pytest

MAKE = {"array": "data = np.zeros(9_000_001)", "tensor": "data = torch.zeros(9_000_001, dtype=torch.float64)"}


@pytest.mark.parametrize("kind", MAKE)
def test_the_notebook_keeps_its_own_memory_and_nothing_of_the_run(kernel, kind):
    kernel.run(MAKE[kind])
    kernel.run("%%tpu_train --mode cores\nn = float(data.sum())")
    links = [mapping.path for mapping in psutil.Process(kernel.pid).memory_maps()]
    links += kernel.value("[os.path.realpath(f'/proc/self/fd/{fd}') for fd in os.listdir('/proc/self/fd')]")
    assert [link for link in links if "tpu_magic-inputs" in link] == []
    kernel.run("data.resize(5, refcheck=False)" if kind == "array" else "data.resize_(10_000_000)")


def test_no_write_of_another_thread_is_lost(kernel):
    kernel.run("""X, rng = np.zeros(16_000_000), np.random.default_rng(0)
thread = threading.Thread(target=rng.standard_gamma, args=(.5,), kwargs=dict(out=X))
thread.start()
get_ipython().run_cell_magic("tpu_train", "", "n = len(X)")
thread.join()""")
    assert kernel.value("int((X == 0).sum()), n") == (0, 16_000_000)


def test_the_cores_changes_reach_the_notebook_only_with_a_success(kernel):
    kernel.run(MAKE["array"])
    kernel.fail("%%tpu_train\ndata[4_000_000] = 7\n1 / 0")
    assert kernel.value("float(data.sum())") == 0
    kernel.run("%%tpu_train\ndata[4_000_000] = 8")
    assert kernel.value("float(data.sum())") == 8


@pytest.mark.parametrize("count", [4, 100_000])
@pytest.mark.parametrize("away", ["os.remove('a.npy')", "os.rename('a.npy', 'old.npy')"])
def test_a_mapped_array_whose_file_was_replaced_has_the_notebooks_data(kernel, away, count):
    kernel.run(f"np.save('a.npy', np.ones({count}))\nA = np.load('a.npy', mmap_mode='r')")
    kernel.run(f"{away}\nnp.save('a.npy', np.zeros({count}))")
    kernel.run("%%tpu_train\ntotal = float(A.sum()), float(A[1:].sum())")
    assert kernel.value("total") == (count, count - 1)
