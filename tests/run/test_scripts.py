import pytest
from command_line import tpu_magic

SCRIPT = """
import os, sys, sibling
if __name__ == "__main__":
    print(sys.argv, os.path.basename(__file__), sibling.VALUE)
    sys.exit(int(sys.argv[-1]))
"""


def write(directory):
    (directory / "my code").mkdir()
    (directory / "my code/train.py").write_text(SCRIPT)
    (directory / "my code/sibling.py").write_text("VALUE = 7")


def test_tpu_run(kernel):
    write(kernel.directory)
    kernel.use_clock()  # while it stands still, a line waits for all cores
    cell = kernel.run("%tpu_run --mode cores --seed 1 'my code/train.py' --seed 3e-4 0")
    assert cell.stdout == "[cores 0-1] ['my code/train.py', '--seed', '3e-4', '0'] train.py 7\n"
    _, found = kernel.fail("%tpu_run 'my code/train.py' 4")
    assert "SystemExit: 4" in found.message and "my code/train.py, line 5" in found.message
    assert "No such file" in kernel.attempt("%tpu_run missing.py").text


@pytest.mark.heavy
def test_the_command_line_passes_on_the_exit_status(tmp_path):
    write(tmp_path)
    result = tpu_magic("run", "--cores", 2, "my code/train.py", 5, cwd=tmp_path)
    assert result.returncode == 5 and result.stdout.endswith("['my code/train.py', '5'] train.py 7\n")
    assert "user-error" in tpu_magic("runs", cwd=tmp_path).stdout
    assert "Dry run: nothing to do" in tpu_magic("setup", "--dry-run", "--device", "cpu", cwd=tmp_path).stdout
    assert tpu_magic("run", "--nonsense", "x.py", cwd=tmp_path).returncode == 2
