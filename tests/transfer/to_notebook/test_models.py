"""Models and optimizers come back trained, whole and without their wrappers."""

import pytest


@pytest.mark.parametrize("flags", ["", "--out model,opt,schedule"])
def test_a_given_optimizer_and_scheduler_go_on_in_the_next_run(kernel, flags):
    kernel.run("""model = nn.Linear(4, 1)
opt = first_opt = torch.optim.AdamW(model.parameters(), 1.0)
schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)""")
    for runs in (1, 2):
        kernel.run(f"%%tpu_train {flags}\ntrain(tpu.replicate(model), opt, 4)\nschedule.step()")
        assert kernel.value("int(opt.state[model.weight]['step']), opt.param_groups[0]['lr']") == (4 * runs, 0.5**runs)
    assert kernel.value("opt is first_opt is schedule.optimizer, schedule.last_epoch") == (True, 2)
    kernel.run("model(torch.ones(4)).sum().backward()\nopt.step()\nschedule.step()")


def test_a_given_model_comes_back_with_all_its_state_wherever_it_is_held(kernel):
    kernel.run("""from collections import Counter
class Learner:
    def __init__(self): self.model = nn.Linear(4, 1)
learner, listed, keyed = Learner(), [nn.Linear(4, 1)], {"m": nn.Linear(4, 1)}
m = learner.model
m.scale, m.mask, m._private, m.counts = torch.ones(1), np.zeros(2), 1, Counter()
models = [m, listed[0], keyed["m"]]
before = [model.weight.detach().clone() for model in models]""")
    cell = kernel.run("""%%tpu_train
for net in (learner.model, listed[0], keyed["m"]):
    train(net.to(tpu.device))
net = learner.model
net.scale, net.mask[0], net._private = torch.tensor([5.]), 3, 2
net.counts["a"] += 1
""")
    assert "learner.model" in cell.summary and kernel.warnings() == {}
    assert kernel.value("[torch.equal(a, b.weight) for a, b in zip(before, models)]") == [False] * 3
    assert kernel.value("m.scale.item(), m.mask.tolist(), m._private, dict(m.counts)") == (5, [3, 0], 2, {"a": 1})
    assert kernel.value("learner.model is m is net, m.weight.device.type") == (True, "cpu")


def test_an_object_made_by_the_cell_comes_back_if_it_holds_a_model(kernel):
    cell = kernel.run("""%%tpu_train
class Learner:
    def __init__(self, lock=None): self.model, self.lock = tpu.replicate(nn.Linear(4, 1)), lock
learner, locked = Learner(), Learner(threading.Lock())
train(learner.model)
""")
    assert kernel.value("learner.model.weight.device.type, type(locked_model).__name__") == ("cpu", "Linear")
    assert "locked_model" in cell.summary and "on the cores" in kernel.attempt("locked").traceback


@pytest.mark.parametrize("layout", ["2", "1x2"])
def test_tied_weights_stay_tied_through_a_spawn_and_a_save_after_it_is_trained(kernel, layout):
    kernel.run("""model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
model[1].weight = model[0].weight
before = model[0].weight.detach().clone()""")
    kernel.run(f"""%%tpu_train --cores {layout}
def work(index):
    train(model.to(tpu.device))
    assert model[0].weight is model[1].weight
xmp.spawn(work)
torch.save(model.state_dict(), "final.pt")
""")
    assert kernel.value("torch.equal(before, model[0].weight), model[0].weight is model[1].weight") == (False, True)
    assert kernel.value("torch.equal(torch.load('final.pt')['0.weight'], model[0].weight)")


def test_tied_weights_under_notebook_launcher(kernel):
    kernel.run("""from accelerate import Accelerator, notebook_launcher
model = nn.Sequential(nn.Embedding(8, 4), nn.Linear(4, 8, bias=False))
model[1].weight = model[0].weight
before = model[0].weight.detach().clone()
def work():
    accelerator = Accelerator()
    net = accelerator.prepare(model)
    optimizer = accelerator.prepare(torch.optim.SGD(net.parameters(), lr=0.1))
    accelerator.backward(net(torch.arange(8).to(accelerator.device)).pow(2).mean())
    optimizer.step()
    torch_xla.sync()""")
    kernel.run("%%tpu_train\nnotebook_launcher(work)")
    assert kernel.value("torch.equal(before, model[0].weight), model[0].weight is model[1].weight") == (False, True)


def test_a_model_built_on_the_meta_device(kernel):
    kernel.run("with torch.device('meta'):\n    model = nn.Linear(4, 1)")
    kernel.run("%%tpu_train\nmodel.to_empty(device=tpu.device)\nmodel.reset_parameters()\ntrain(model)\nscore = 0.5")
    assert kernel.value("model.weight.device.type, score") == ("cpu", 0.5)


@pytest.mark.parametrize("moved", ["model.to(tpu.device)", "tpu.replicate(model)"])
def test_a_sharded_model_comes_back_whole_and_trained_as_without_shards(kernel, moved):
    kernel.run("""import copy
model = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, 1))
plain = copy.deepcopy(model)""")
    kernel.run(f"""%%tpu_train
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel as FSDP
w = FSDP({moved})
optimizer = torch.optim.SGD(w.parameters(), 0.01)
for _ in range(3):
    optimizer.zero_grad()
    w(torch.ones(2, 4, device=tpu.device)).pow(2).sum().backward()
    optimizer.step()
    torch_xla.sync()
""")
    kernel.run("""optimizer = torch.optim.SGD(plain.parameters(), 0.01)
for _ in range(3):
    optimizer.zero_grad()
    plain(torch.ones(2, 4)).pow(2).sum().backward()
    optimizer.step()
torch.testing.assert_close(model.state_dict(), plain.state_dict())
torch.testing.assert_close(model(torch.ones(4)), plain(torch.ones(4)))""")
    assert kernel.value("w is model")


def test_spmd_wrappers_stay_behind(kernel):
    kernel.run("model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))")
    kernel.run("""%%tpu_train --mode spmd
import torch_xla.distributed.spmd as xs
from torch_xla.experimental.spmd_fully_sharded_data_parallel import SpmdFullyShardedDataParallel as FSDP
mesh = xs.Mesh(np.arange(2), (2, 1), ("fsdp", "model"))
model[0] = FSDP(model[0], mesh=mesh)
sharded = FSDP(model, mesh=mesh)
train(sharded)
""")
    assert kernel.value("list(model.state_dict()), sharded is model") == (
        ["0.weight", "0.bias", "1.weight", "1.bias"],
        True,
    )


@pytest.mark.heavy
def test_the_trainers_fsdp_wrappers_stay_behind(kernel):
    kernel.run("""from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
model = LlamaForCausalLM(LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2))
before = {name: value.clone() for name, value in model.state_dict().items()}
rows = [{"input_ids": torch.arange(8), "labels": torch.arange(8)} for _ in range(8)]""")
    _, found = kernel.fail("""%%tpu_train --mode spmd
fsdp = {"xla": True, "xla_fsdp_v2": True, "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"]}
arguments = TrainingArguments("out", max_steps=2, per_device_train_batch_size=4, save_strategy="no",
                              report_to="none", fsdp=True, fsdp_config=fsdp)
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.create_optimizer()
trainer.train()
""")
    assert found.code == "optimizer-detached"  # this one was made before the model moved
    kernel.run("%tpu_runs --restore")
    assert kernel.value("type(model.model.layers[0]).__name__, list(model.state_dict()) == list(before)") == (
        "LlamaDecoderLayer",
        True,
    )
    kernel.run("model(torch.arange(8)[None])")
