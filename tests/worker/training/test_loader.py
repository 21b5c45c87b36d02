import pytest

PASSES = """%%tpu_train --seed-per-core
from torch.utils.data import DistributedSampler, IterableDataset, RandomSampler, WeightedRandomSampler
import itertools
class Stream(IterableDataset):
    def __iter__(self): return iter(range(7))
loader = tpu.loader({arguments})
passes = [tpu.gather([batch.tolist() for batch in loader]) for _ in range(2)]
"""


def passes(kernel, arguments):
    """Each pass's samples, as the cores have them together."""
    kernel.run(PASSES.format(arguments=arguments))
    return [
        [n for step in zip(*cores, strict=True) for pair in zip(*step, strict=True) for n in pair]
        for cores in kernel.value("passes")
    ]


@pytest.mark.parametrize(
    ("arguments", "first", "second"),
    [
        ("range(9), 2, sampler=[8, 1, 1, 5, 0]", [8, 1, 1, 5, 0, 8], None),
        ("range(4), 2, sampler=DistributedSampler(range(4), 2, tpu.rank, False)", [0, 1, 2, 3], None),
        ("range(5), 1, steps=2", [0, 1, 2, 3], [4, 0, 1, 2]),
        ("range(9), 1, sampler=itertools.count(), steps=2", [0, 1, 2, 3], [4, 5, 6, 7]),
        ("Stream(), 2", [0, 1, 2, 3, 4, 5, 6, 4], None),
        ("Stream(), 2, drop_last=True, num_workers=1", [0, 1, 2, 3], None),
        ("Stream(), 2, steps=1", [0, 1, 2, 3], [4, 5, 6, 0]),
        ("itertools.count(), 1, steps=2", [0, 1, 2, 3], [4, 5, 6, 7]),
    ],
)
def test_samplers_and_streams_are_shared_out_evenly(kernel, arguments, first, second):
    assert passes(kernel, arguments) == [first, second or first]


@pytest.mark.parametrize("sampler", ["RandomSampler(range(12))", "WeightedRandomSampler([1] * 12, 12, False)"])
def test_a_random_sampler_has_one_order_for_all_cores_and_a_new_one_each_pass(kernel, sampler):
    first, second = passes(kernel, f"range(12), 2, sampler={sampler}")
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


@pytest.mark.parametrize("arguments", ["range(12), 1, sampler=RandomSampler(range(12))", "Stream(), 1, steps=6"])
def test_a_pass_resumes_where_it_was(kernel, arguments):
    cell = f"""%%tpu_train --mode cores --retries 1
from torch.utils.data import IterableDataset, RandomSampler
class Stream(IterableDataset):
    def __iter__(self): return iter(range(100))
loader, seen = tpu.loader({arguments}), []
tpu.resume(seen=seen)
while len(seen) < 12:
    for batch in loader:
        seen.append(batch.item())
        tpu.checkpoint(len(seen), seen=seen)
        if CRASH and (tpu.attempt, len(seen)) == (1, 8): os._exit(1)
"""
    kernel.run(cell.replace("CRASH", "False"))
    undisturbed = kernel.value("seen")
    kernel.run(cell.replace("CRASH", "True"))
    assert kernel.value("seen") == undisturbed and kernel.last("run.attempts") == 2


def test_under_spmd_each_tensor_of_a_batch_is_sharded(kernel):
    kernel.run("""%%tpu_train --mode spmd
import torch_xla.distributed.spmd as xs
rows, how = [{"x": torch.ones(2, 2), "y": n} for n in range(7)], torch_xla._XLAC._get_xla_sharding_spec
own = xs.ShardingSpec(xs.Mesh(np.arange(2), (2,), ("a",)), (None, "a", None))
specs = [how(tensor)[:15] for batch in tpu.loader(rows, 4) for tensor in batch.values()]
specs.append(how(next(iter(tpu.loader(rows, 4, input_sharding=own)))["x"])[:15])
total = sum(batch["y"].sum().item() for batch in tpu.loader(rows, 4))
""")
    assert kernel.value("specs") == ["{devices=[2,1,1", "{devices=[2]0,1"] * 2 + ["{devices=[1,2,1"]
    assert kernel.value("total") == 21


@pytest.mark.parametrize(("shape", "parts"), [((4, 1), 4), ((2, 2), 2), ((1, 4), 1)])
def test_batches_are_sharded_along_the_global_meshs_data_axis(kernel, shape, parts):
    kernel.run(f"""%%tpu_train --mode spmd --cores 4
import torch_xla.distributed.spmd as xs
xs.set_global_mesh(xs.Mesh(np.arange(4), {shape}, ("fsdp", "model")))
(batch,) = tpu.loader(TensorDataset(torch.ones(8, 3), torch.arange(8)), 8)
rows = [len(xs.XLAShardedTensor(tensor).local_shards[0].data) for tensor in batch]
total = (batch[0].sum(1) * batch[1]).sum().item()
""")
    assert kernel.value("rows, total") == ([8 // parts] * 2, 84)


def test_bad_input(kernel):
    kernel.assert_refused(
        "",
        {
            "tpu.loader([], 1)": "is empty",
            "tpu.loader(range(3), 2, drop_last=True)": "3 samples make no batch",
            "tpu.loader(range(3), 1, steps=0)": "`steps` are",
            "tpu.loader(range(3), 1, True, sampler=[0])": "leave out `shuffle`",
            "tpu.loader(range(3), 1, sampler=iter([0]))": "needs `steps=`",
            "tpu.loader(iter([0]), 1, True)": "its own order",
            "list(tpu.loader(iter([]), 1))": "no sample",
            "tpu.loader(DataLoader([0]), 1)": "set them there",
            "tpu.loader(DataLoader(range(9), 3))": "a multiple of 2",
            "tpu.loader(range(3), 1, input_sharding=1)": "--mode spmd",
        },
    )
