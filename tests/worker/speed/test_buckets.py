from types import SimpleNamespace

import pytest
import torch

from tpu_magic.worker.speed.buckets import Buckets, bucket_for

RIGHT, LEFT = [[1, 1, 1], [1, 1, 0]], [[1, 1, 1], [0, 1, 1]]


def padded(batch, collate=None, lengths=(4, 8)):
    return Buckets(SimpleNamespace(cell=SimpleNamespace(buckets=lengths))).pad(batch, collate)


def tensors(**lists):
    return {name: torch.tensor(values) for name, values in lists.items()}


def lists(batch):
    return {name: value.tolist() for name, value in batch.items()}


@pytest.mark.parametrize(
    ("length", "lengths", "bucket"), [(1, (), 16), (32, (), 32), (33, (), 64), (5, (4, 8), 8), (9, (4, 8), 9)]
)
def test_the_bucket_is_the_smallest_that_is_enough_and_nothing_is_cut(length, lengths, bucket):
    assert bucket_for(length, lengths) == bucket


def test_tokens_get_the_pad_token_and_labels_are_ignored():
    batch = tensors(input_ids=[[5, 6, 7], [5, 6, 9]], attention_mask=RIGHT, labels=[[1, 2, 3], [1, 2, -100]])
    assert lists(padded(batch)) == {
        "input_ids": [[5, 6, 7, 9], [5, 6, 9, 9]],
        "attention_mask": [[1, 1, 1, 0], [1, 1, 0, 0]],
        "labels": [[1, 2, 3, -100], [1, 2, -100, -100]],
    }
    assert batch["input_ids"].shape == (2, 3)


def test_the_side_is_that_of_the_batchs_own_padding():
    assert lists(padded(tensors(attention_mask=LEFT))) == {"attention_mask": [[0, 1, 1, 1], [0, 0, 1, 1]]}


def test_a_batch_without_padding_follows_the_tokenizer_or_is_left_alone():
    batch = tensors(input_ids=[[5, 6]], attention_mask=[[1, 1]])
    collate = SimpleNamespace(tokenizer=SimpleNamespace(pad_token_id=2, padding_side="left"))
    assert padded(batch, collate)["input_ids"].tolist() == [[2, 2, 5, 6]]
    assert padded(batch) is batch


def test_labels_of_whole_texts_stay_as_they_are():
    batch = tensors(attention_mask=RIGHT, labels=[[0.0, 1.0, 0.0], [1.0, 1.0, 0.0]], weights=[1, 2])
    assert {name: value.shape for name, value in padded(batch).items()} == {
        "attention_mask": (2, 4),
        "labels": (2, 3),
        "weights": (2,),
    }
    assert padded([batch, torch.tensor([0, 1])])[1].tolist() == [0, 1]


def test_a_decoders_text_has_a_bucket_of_its_own():
    batch = tensors(attention_mask=LEFT, labels=[[1] * 5, [1] * 5], decoder_input_ids=[[2] * 5, [2] * 5])
    assert padded(batch)["labels"].tolist() == [[1] * 5 + [-100] * 3] * 2


def test_without_the_flag_or_a_mask_nothing_changes():
    batch, other = tensors(attention_mask=RIGHT), tensors(input_ids=RIGHT)
    assert padded(batch, lengths=None) is batch and padded(other) is other


TEXTS = """
torch.manual_seed(0)
texts = [{"input_ids": [1 + (row + at) % 7 for at in range(2 + row)], "labels": row % 2} for row in range(24)]
def collate(rows):
    ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], batch_first=True)
    labels = torch.tensor([row["labels"] for row in rows])
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
"""


@pytest.mark.recipes
def test_the_trainer_gets_the_same_weights_from_fewer_programs(kernel):
    cell = """%%tpu_train --cores 1 --out weights {}
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments
torch.manual_seed(0)
sizes = dict(vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
model = BertForSequenceClassification(BertConfig(**sizes, hidden_dropout_prob=0, attention_probs_dropout_prob=0))
arguments = TrainingArguments("out", per_device_train_batch_size=2, num_train_epochs=1, save_strategy="no", optim="sgd")
Trainer(model, arguments, collate, texts).train()
weights = model.classifier.weight.flatten().tolist()
"""
    kernel.run(TEXTS)
    kernel.run(cell.format(""))
    expected = kernel.value("weights")
    assert "--buckets auto" in kernel.warnings()["recompilation"].fix
    kernel.run(cell.format("--buckets [32]"))
    assert kernel.value("weights") == pytest.approx(expected, abs=1e-6)
    assert kernel.last("run.compiles") <= 5 and kernel.warnings() == {}


def test_predict_gives_the_same_outputs_from_one_program(kernel):
    kernel.run(f"""{TEXTS}
embed = nn.Embedding(8, 2)
def score(batch):
    return (embed(batch["input_ids"]) * batch["attention_mask"][..., None]).sum(1)
expected = score(collate(texts)).flatten().tolist()
""")
    kernel.run("""%%tpu_train --mode cores --buckets 32,64 --out scores
tpu.replicate(embed)
scores = tpu.predict(score, texts, 2, collate_fn=collate).flatten().tolist()
""")
    assert kernel.value("scores") == pytest.approx(kernel.value("expected"), abs=1e-5)
    assert kernel.last("run.compiles") <= 2
