"""A run ends only when the files that the cell has begun are whole."""

import pytest


def test_a_file_that_is_still_being_written_is_waited_for(kernel):
    kernel.set_limits(exit=1)
    kernel.run("""%%tpu_train
import subprocess
def write():
    with open("thread.bin", "wb", 0) as file:
        for _ in range(60):
            file.write(b"x" * 1000), time.sleep(0.05)
if tpu.is_master:
    threading.Thread(target=write).start()
    subprocess.Popen("for n in $(seq 80); do echo x; sleep 0.05; done > child.txt", shell=True)
""")
    assert [(kernel.directory / name).stat().st_size for name in ("thread.bin", "child.txt")] == [60_000, 160]


@pytest.mark.parametrize(
    "start",
    [
        "threading.Thread(target=write).start()",
        "subprocess.Popen('echo x; exec sleep 999', shell=True, stdout=open('half.bin', 'w'))",
    ],
    ids=["a thread", "a program"],
)
def test_a_file_that_is_cut_short_fails_the_run(kernel, start):
    kernel.set_limits(exit=1)
    _, found = kernel.fail(f"""%%tpu_train
import subprocess
def write():
    with open("half.bin", "wb") as file:
        file.write(b"x"), time.sleep(999)
model = nn.Linear(1, 1)
{start}
""")
    assert found.code == "exit-stall" and "cut short" in found.message and kernel.last("'model' in run.results")
