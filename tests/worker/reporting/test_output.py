import re

import pytest


def test_output_is_labelled_and_merged(kernel):
    cell = kernel.run("""%%tpu_train --cores 2x2
import logging
print("same")
print("mine", tpu.rank)
xm.master_print("master é")
logging.warning("logged")
if tpu.rank == 2:
    os.write(2, b"native \\xff\\n")
    print("no newline", end="")
""")
    assert cell.stdout.count("same\n") == 1 and cell.stderr.count("logged") == 1
    expected = [
        *(f"[core {rank}] mine {rank}" for rank in range(4)),
        "[core 0] master é",
        "[core 2] no newline",
    ]
    assert set(expected) <= set(cell.stdout.splitlines())
    assert "[core 2] native \ufffd" in cell.stderr


def test_output_steps_and_ram_show_while_the_cell_runs(kernel):
    cell = kernel.start("""%%tpu_train --mode cores
optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1).cuda())], 0.1)
for _ in range(1234):
    optimizer.step()
print("so far so good")
while not os.path.exists("go"):
    time.sleep(0.01)
""")
    kernel.until(lambda: "so far so good" in cell.stdout, during=cell)
    row = r"core (\d)<.*?>1,234<.*?\d+ MiB"
    kernel.until(lambda: re.findall(row, kernel.dashboard) == ["0", "1"], during=cell)
    (kernel.directory / "go").touch()
    assert kernel.finish(cell).status == "ok"
    assert kernel.widgets == {} and "1,234" in cell.html


def test_display_figures_and_the_closing_expression(kernel):
    cell = kernel.run("""%%tpu_train
import matplotlib.pyplot as plt, pandas as pd
display(pd.DataFrame({"column": [1]}))
import IPython.display
IPython.display.display(IPython.display.HTML("<b>bold</b>"))
plt.plot([1, 2])
plt.show()
6 * 7
""")
    assert sum("<th>column</th>" in bundle.get("text/html", "") for bundle in cell.displays) == 1
    assert sum(bundle.get("text/html") == "<b>bold</b>" for bundle in cell.displays) == 1
    assert sum("image/png" in bundle for bundle in cell.displays) == 1
    assert cell.stdout == "42\n"


@pytest.mark.heavy
def test_a_million_lines_do_not_flood_the_notebook(kernel):
    cell = kernel.run("%%tpu_train\nfor i in range(500_000):\n    print(tpu.rank, i)")
    assert len(cell.stdout) < 200_000 and "lines not shown" in cell.stdout
    assert "[core 1] 1 0\n" in cell.stdout and "[core 1] 1 499999\n" in cell.stdout


def test_programs_that_draw_on_a_terminal_leave_plain_lines(kernel):
    cell = kernel.run(r"""%%tpu_train --cores 1
from rich.progress import track
for _ in track(range(20), "counting", refresh_per_second=100):
    time.sleep(0.02)
print("\x1b[?25l\x1b[2K\x1b[1A\x1b[31mred\x1b[0m")
""")
    bar, coloured = cell.stdout.splitlines()
    assert "100%" in bar and "\x1b" not in bar and coloured == "\x1b[31mred\x1b[0m"
