"""Generated notebooks for one GPU give the numbers of plain PyTorch. `make soak` runs 300 of them."""

import os

import pytest
from gpu_loops import generate

NUMBERS = "{**result, **{name: value.flatten().tolist() for name, value in model.state_dict().items()}}"
# These have most of the habits between them.
SEEDS = range(int(os.environ["GPU_LOOPS"])) if "GPU_LOOPS" in os.environ else (0, 1)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_notebook_for_one_gpu_gives_the_numbers_of_plain_pytorch(either, seed, record_property):
    notebook = generate(seed)
    either.run(notebook.earlier)
    cell = either.run(f"%%tpu_train --cores {(2, 4, 8)[seed % 3]}\n{notebook.training}")
    assert either.last("run.mode") == "single" and "did the same work" not in cell.summary
    ours = either.value(NUMBERS)
    either.run("model.eval(); model(X).sum().backward()")
    either.run(f"%reset -f\n{notebook.for_the_cpu()}")
    plain = either.value(NUMBERS)
    assert {name: len(values) for name, values in ours.items()} == {name: len(values) for name, values in plain.items()}
    differences = {
        name: max((abs(a - b) for a, b in zip(ours[name], plain[name], strict=True)), default=0) for name in plain
    }
    record_property("difference", max(differences.values()))
    assert {name: value for name, value in differences.items() if not value <= 1e-4} == {}
