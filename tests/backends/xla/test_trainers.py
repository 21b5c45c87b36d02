"""Hugging Face's Trainer and Lightning's: resuming, the time limit, their metrics, and sharding."""

import pytest

pytestmark = pytest.mark.recipes
LLAMA = """
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments
import copy
torch.manual_seed(0)
config = LlamaConfig(vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2)
start = LlamaForCausalLM(config)
rows = [dict(input_ids=(ids := torch.randint(16, (4,))), labels=ids) for _ in range(32)]
def weights(model): return nn.utils.parameters_to_vector(model.parameters()).tolist()
class Fault(TrainerCallback):
    def on_step_begin(self, args, state, *_, **__): FAULT(state.global_step)
FAULT = bool
"""
TRAIN = """%%tpu_train {flags}
model = copy.deepcopy(start)
arguments = TrainingArguments("out", max_steps=6, learning_rate=0.01, per_device_train_batch_size=2, {arguments})
trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:4], callbacks=[Fault])
trainer.train()
history = trainer.state.log_history
"""
FSDP = "fsdp=True, fsdp_config={'xla': True, 'xla_fsdp_v2': True}"
CRASH = "from tpu_magic import tpu\nFAULT = lambda step: (tpu.attempt, step) == (1, 3) and os._exit(1)"


def steps(kernel):
    return kernel.last("run.cores[0].steps")


@pytest.mark.parametrize("sharding", ["", FSDP], ids=["cores", "FSDP"])
def test_a_trainer_resumes_from_its_own_checkpoint_to_the_same_weights(kernel, sharding):
    kernel.run(LLAMA)
    cell = kernel.run(TRAIN.format(flags="", arguments=f"save_steps=2, {sharding}"))
    undisturbed = kernel.value("weights(model)")
    assert undisturbed != kernel.value("weights(start)") and ("mode spmd" in cell.summary) == bool(sharding)
    assert kernel.value("weights(LlamaForCausalLM.from_pretrained('out/checkpoint-6'))") == undisturbed
    kernel.run(CRASH)
    for flags, trained in [("--name a --retries 1", 4), ("--name a", 0)]:
        kernel.run(TRAIN.format(flags=flags, arguments=f"save_steps=2, {sharding}"))
        assert kernel.value("weights(model)") == pytest.approx(undisturbed, abs=1e-6) and steps(kernel) == trained
    (kernel.directory / "out/checkpoint-6/optimizer.pt").write_bytes(b"of another fold")
    _, found = kernel.fail(TRAIN.format(flags="--name a", arguments=sharding))
    assert found.code == "checkpoint-unusable" and "written over" in found.message


def test_at_the_time_limit_a_trainer_saves_and_ends_with_its_model_and_goes_on_elsewhere(kernel):
    kernel.use_clock()
    kernel.run(LLAMA + "from tpu_magic import tpu\nFAULT = lambda step: tpu.is_master and clock.skip(100)")
    kernel.run("os.mkdir('today'); os.chdir('today')")
    kernel.run(TRAIN.format(flags="--name t --time-limit 450", arguments=""))
    assert (kernel.last("run.status"), steps(kernel), kernel.warnings()) == ("stopped", 3, {})
    assert kernel.value("weights(model) != weights(start)")
    kernel.run("os.chdir('..'); os.rename('today', 'input')")
    kernel.run(TRAIN.format(flags="--name t --resume-from input", arguments=""))
    assert (kernel.last("run.status"), steps(kernel)) == ("succeeded", 3)


def test_a_trainers_metrics_are_plotted_and_our_loss_is_its_own(kernel):
    kernel.run(LLAMA)
    arguments = "gradient_accumulation_steps=2, save_strategy='no', "
    kernel.run(TRAIN.format(flags="--cores 1", arguments=arguments))
    unlogged = [value for _, value in kernel.last("run.metrics['loss']")]
    assert len(unlogged) == 6 and sum(unlogged) / 6 == pytest.approx(kernel.value("history[-1]['train_loss']"))
    kernel.run(TRAIN.format(flags="", arguments=arguments + "logging_steps=2, eval_strategy='steps', eval_steps=3"))
    for name in ("loss", "eval_loss", "learning_rate"):
        own = kernel.value(f"[(row['step'], row['{name}']) for row in history if '{name}' in row]")
        assert kernel.last(f"run.metrics['{name}']") == own != []


@pytest.mark.parametrize("sharding", ["", FSDP], ids=["cores", "FSDP"])
def test_sft_with_lora_and_its_defaults(kernel, sharding):
    pytest.importorskip("trl")
    kernel.run(f"""{LLAMA}
import datasets, peft, tokenizers, transformers, trl
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({{word: n for n, word in enumerate("abcdefgh")}}, "a"))
words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="h", pad_token="a")
texts = datasets.Dataset.from_dict(dict(text=["b c d e "] * 32))
start.save_pretrained("llama")
{CRASH}
""")
    kernel.run(f"""%%tpu_train --retries 1
arguments = trl.SFTConfig("out", max_steps=4, save_steps=2, learning_rate=0.05, {sharding})
lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM")
trainer = trl.SFTTrainer("llama", arguments, None, texts, None, tokenizer, peft_config=lora, callbacks=[Fault])
trainer.train()
model = trainer.model
""")
    kernel.run(
        "ids = torch.tensor([[1, 2, 3, 4]])\nsaved = peft.AutoPeftModelForCausalLM.from_pretrained('out/checkpoint-4')"
    )
    before, after, saved = kernel.value("[m(ids, labels=ids).loss.item() for m in (start, model, saved)]")
    assert after < before and saved == pytest.approx(after, abs=1e-5) and steps(kernel) == 2


LIGHTNING = """
import lightning as L
from tpu_magic import tpu
data = TensorDataset(torch.ones(16, 1))
class Counter(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.count = nn.Parameter(torch.zeros(()))
    def training_step(self, batch):
        FAULT(self.global_step)
        return -self.count
    def validation_step(self, batch):
        self.log("val_count", self.count * 1)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)
"""
FIT = """%%tpu_train {flags}
model = Counter()
trainer = L.Trainer(accelerator="tpu", max_epochs=3, accumulate_grad_batches=2, log_every_n_steps=2, logger=False)
trainer.fit(model, DataLoader(data, 2), DataLoader(data, 8))
"""


def test_lightning_resumes_and_its_metrics_are_plotted(kernel):
    kernel.run(LIGHTNING + CRASH)
    kernel.run(FIT.format(flags="--retries 1"))
    assert (kernel.value("model.count.item()"), steps(kernel)) == (6, 4)
    assert kernel.last("run.metrics") == {
        "loss": [(1, -2), (2, -3), (3, -4), (4, -5)],
        "learning_rate": [(2, 1), (4, 1)],
        "val_count": [(2, 4), (4, 6)],
    }


def test_lightning_resumes_with_the_order_of_the_epoch_that_follows(kernel):
    kernel.run(f"""{LIGHTNING}{CRASH}
data = TensorDataset(torch.arange(16.0))
class Counter(Counter):
    def training_step(self, batch):
        if tpu.is_master: print(self.current_epoch, batch[0].tolist(), file=open(f"seen-{{tpu.attempt}}", "a"))
        return super().training_step(batch)
""")
    kernel.run(FIT.format(flags="--retries 1"))
    resumed = (kernel.directory / "seen-2").read_text()
    kernel.run("FAULT = bool\nos.remove('seen-1')")
    kernel.run(FIT.format(flags=""))
    assert resumed.startswith("1 ") and (kernel.directory / "seen-1").read_text().endswith(resumed)


def test_at_the_time_limit_lightning_saves_and_ends_with_its_model(kernel):
    kernel.use_clock()
    kernel.run(LIGHTNING + "FAULT = lambda step: tpu.is_master and clock.skip(50)")
    for flags, ending in [("--name t --time-limit 450", ("stopped", 3)), ("--name t", ("succeeded", 6))]:
        kernel.run(FIT.format(flags=flags))
        assert (kernel.last("run.status"), kernel.value("model.count.item()")) == ending and steps(kernel) == 3


def test_a_trainer_with_other_settings_or_data_is_refused_and_more_steps_resume(kernel):
    kernel.run(LLAMA)
    cell = TRAIN.format(flags="--name a", arguments="save_steps=2, logging_steps=1, lr_scheduler_type='constant'")
    kernel.run(cell)
    for old, new, said in [("0.01", "0.02", "`learning_rate` was 0.01"), ("=rows,", "=rows[1:],", "`train_dataset`")]:
        _, found = kernel.fail(cell.replace(old, new))
        assert found.code == "resume-changed" and said in found.message and steps(kernel) == 0
    kernel.run(cell.replace("max_steps=6", "max_steps=8"))
    assert steps(kernel) == 2
    kernel.run(
        cell.replace("max_steps=6", "max_steps=10").replace("0.01", "0.02").replace("a\n", "a --resume-anyway\n")
    )
    assert steps(kernel) == 2 and kernel.last("run.metrics['learning_rate']") == [(1, 0.02), (2, 0.02)]


def test_lightning_with_other_settings_is_refused_and_more_epochs_resume(kernel):
    kernel.run(LIGHTNING + "FAULT = bool")
    cell = FIT.format(flags="--name a")
    kernel.run(cell)
    kernel.run(cell.replace("max_epochs=3", "max_epochs=4"))
    assert (kernel.value("model.count.item()"), steps(kernel)) == (8, 2)
    kernel.run(LIGHTNING.replace("1.0", "3.0"))
    _, found = kernel.fail(longer := cell.replace("max_epochs=3", "max_epochs=5"))
    assert found.code == "resume-changed" and "Counter.configure_optimizers" in found.message
    kernel.run(longer.replace("--name a", "--name a --resume-anyway"))
    assert kernel.value("model.count.item()") == 14


def test_lightnings_checkpoint_runs_no_code_and_its_hyperparameters_may_be_anything(kernel):
    kernel.run(f"""{LIGHTNING}
FAULT = bool
class Evil:
    def __reduce__(self): return __import__("shutil").copy, (sys.executable, "ran")
    def __copy__(self): return self
class Counter(Counter):
    def on_save_checkpoint(self, saved): saved[os.environ["KEY"]] = {{"a": Evil()}}
""")
    for key, ending in [("hyper_parameters", "succeeded"), ("extra", "failed")]:
        kernel.run(f"os.environ['KEY'] = {key!r}")
        kernel.run(cell := FIT.format(flags=f"--name {key}"))
        kernel.attempt(cell.replace("max_epochs=3", "max_epochs=4"))
        assert kernel.last("run.status") == ending and not (kernel.directory / "ran").exists()
