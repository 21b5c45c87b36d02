"""A run that has trained nothing, or whose weights are not finite, does not succeed."""

import pytest

LOOP = """%%tpu_train {flags}
optimizer = torch.optim.SGD(tpu.replicate(model).parameters(), 0.1)
for step in range({steps}):
    {before}
    (model(torch.ones(2).to(tpu.device)).sum() * torch.tensor({factor}).to(tpu.device)).backward()
    tpu.step(optimizer)
{after}
"""


def loop(flags="", steps=3, before="pass", factor="1.0", after=""):
    return LOOP.format(flags=flags, steps=steps, before=before, factor=factor, after=after)


@pytest.fixture(autouse=True)
def model(either):
    either.run("model = nn.Linear(2, 1)\nfirst = model.weight.tolist()")


@pytest.mark.parametrize("flags", ["", "--mode cores"])
def test_a_loss_that_turns_nan_stops_the_run_and_leaves_the_model_alone(either, flags):
    cell, found = either.fail(loop(flags, steps=10**9, factor="torch.nan if step > 2 else 1.0"))
    assert found.code == "nan-loss" and "--restore" in cell.summary and either.value("model.weight.tolist() == first")


@pytest.mark.parametrize("spoil", ["torch.nan", "torch.inf"])
def test_weights_that_the_last_line_has_spoiled_fail_the_run(either, spoil):
    _, found = either.fail(loop(after=f"nn.init.constant_(model.bias, {spoil})"))
    assert found.code == "nan-loss" and "`model`" in found.message


def test_a_loop_that_goes_back_to_its_good_weights_succeeds(either):
    either.run(loop(steps=6, factor="torch.nan if step == 2 else 1.0", before="step == 5 and model.reset_parameters()"))
    assert either.value("model.weight.isfinite().all().item()")


def test_minus_infinity_may_mask_some_weights(either):
    either.run("model.mask = nn.Parameter(torch.tensor([0, -torch.inf]))")
    either.run(loop())
    assert either.value("model.weight.tolist() != first")


@pytest.mark.parametrize("steps", [1, 3, 60])
def test_a_later_fold_that_reuses_the_optimizer_fails(either, steps):
    _, found = either.fail(f"""%%tpu_train
def train(net):
    for _ in range({steps}):
        optimizer.zero_grad()
        net(torch.ones(2).to(tpu.device)).sum().backward()
        optimizer.step()
optimizer = torch.optim.SGD(tpu.replicate(model).parameters(), 0.1)
if {steps} > 1: train(model)
train(tpu.replicate(nn.Linear(2, 1)))
""")
    assert found.code == "optimizer-detached"


def test_an_optimizer_that_waits_for_its_turn_is_no_fault(either):
    either.run("head = nn.Linear(1, 1)")
    either.run("waiting = torch.optim.SGD(head.parameters(), 1)")
    either.run(loop(steps=60, before="tpu.replicate(head), waiting.step()"))
    assert either.warnings() == {}
