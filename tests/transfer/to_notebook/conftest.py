import pytest

TRAIN = """
def train(model, optimizer=None, steps=3):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.ones(2, 4, device=tpu.device)).pow(2).sum().backward()
        xm.optimizer_step(optimizer, barrier=True)
from tpu_magic import tpu, last_run
"""


@pytest.fixture
def kernel(kernel):
    kernel.run(TRAIN)
    return kernel
