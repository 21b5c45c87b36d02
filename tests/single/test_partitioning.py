"""Right numbers do not prove that the chips shared the work. XLA's partitioned program does."""

import math
import re

import pytest

TIME_FIRST = """
class TimeFirst(nn.Sequential):
    def forward(self, x):
        return super().forward(x.transpose(0, 1)).mean(0)
"""
TOKENS = "torch.randint(9, (56, 5))"
# The CNN begins with a norm, or its first convolution would have a gradient that XLA drops.
NETWORKS = {
    "cnn": (
        "nn.Sequential(nn.BatchNorm2d(3), nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 6, 3), nn.GroupNorm(2, 6), "
        "nn.MaxPool2d(2), nn.InstanceNorm2d(6), nn.Flatten(), nn.Linear(54, 3))",
        "torch.randn(56, 3, 10, 10)",
    ),
    "transformer": (
        "nn.Sequential(nn.Embedding(9, 12), nn.TransformerEncoderLayer(12, 2, 20, batch_first=True), nn.Flatten(), "
        "nn.Linear(60, 3))",
        TOKENS,
    ),
    "time first": ("TimeFirst(nn.TransformerEncoderLayer(12, 2, 20), nn.Linear(12, 3))", "torch.randn(56, 5, 12)"),
}


def work(program):
    """Of the matrix products and convolutions. The root of the product of each one's three sizes grows as its FLOPs."""
    shapes = dict(re.findall(r"%([\w.-]+) = \w+\[([\d,]*)\]", program))
    calls = re.findall(r"%([\w.-]+) = \S+ (?:dot|convolution)\(%([\w.-]+), %([\w.-]+)\)(.*)", program)
    total = 0
    for *names, options in calls:
        sizes = [[int(size) for size in shapes[name].split(",")] for name in names]
        batch = re.search(r"lhs_batch_dims={([\d,]+)}", options)
        repeats = math.prod(sizes[1][int(axis)] for axis in batch[1].split(",")) if batch else 1
        total += math.sqrt(math.prod(map(math.prod, sizes)) / repeats)
    return total


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.heavy
def test_each_of_8_chips_does_an_eighth_of_the_work(kernel, name, record_property):
    network, inputs = NETWORKS[name]
    kernel.run(f"%env XLA_FLAGS=--xla_dump_to=programs --xla_dump_hlo_pass_re=spmd-partitioning{TIME_FIRST}")
    kernel.run(f"""%%tpu_train --cores 8
model = {network}.cuda()
optimizer = torch.optim.AdamW(model.parameters())
for x, y in DataLoader(TensorDataset({inputs}, torch.arange(56) % 3), 56, shuffle=True):
    optimizer.zero_grad()
    F.cross_entropy(model(x.cuda()), y.cuda()).backward()
    optimizer.step()""")
    whole, own = (
        "".join(path.read_text() for path in kernel.directory.glob(f"programs/*.{when}_spmd-partitioning.*"))
        for when in ("before", "after")
    )
    record_property("share", work(own) / work(whole))
    assert work(own) / work(whole) == pytest.approx(1 / 8) and "all-gather(" not in own


# Each is a layer, and the arguments of its call.
LAYERS = """
torch.manual_seed(0)
x, memory, images = torch.randn(5, 4, 6), torch.randn(3, 4, 2), torch.randn(4, 6, 3, 2) + 3
causal, padding = torch.ones(5, 5, dtype=torch.bool).triu(1), torch.arange(5) > torch.tensor([[1], [4], [2], [3]])
attention = nn.MultiheadAttention
cases = [
    (attention(6, 2), (x, x, x), dict(attn_mask=causal, key_padding_mask=padding, average_attn_weights=False)),
    (attention(6, 2), (x, x, x), dict(attn_mask=causal, is_causal=True, need_weights=False)),
    (attention(6, 3, 0.5, False, kdim=2, vdim=2).eval(), (x, memory, memory), dict(attn_mask=torch.randn(12, 5, 3))),
    (attention(6, 2, batch_first=True), (x, x, x), dict(key_padding_mask=padding.T.flip(0) * -2.0, need_weights=False)),
    (attention(6, 2, add_bias_kv=True), (x, x, x), {}),
    *((layer, (images,), {}) for layer in (
        nn.BatchNorm2d(6, momentum=None), nn.BatchNorm2d(6).eval(), nn.BatchNorm2d(6, 0.1, 0.1, False, False),
        nn.InstanceNorm2d(6, affine=True), nn.InstanceNorm2d(6, track_running_stats=True), nn.GroupNorm(3, 6),
        nn.LayerNorm([3, 2]), nn.LayerNorm([6, 3, 2], bias=False),
    )),
]
for layer, _, _ in cases:
    for tensor in layer.state_dict().values():
        tensor += torch.rand(tensor.shape).to(tensor.dtype) / 2 if tensor.dim() else 0
def numbers(device):
    found = []
    for layer, inputs, options in __import__("copy").deepcopy(cases):
        inputs = [each.detach().to(device).requires_grad_() for each in inputs]
        options = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
        output = layer.to(device)(*inputs, **options)
        outputs = [each for each in output if each is not None] if type(output) is tuple else [output]
        loss = outputs[0].sin().mean()
        found.append([*outputs, *torch.autograd.grad(loss, [*inputs, *layer.parameters()]), *layer.buffers()])
    return [[tensor.detach().cpu() for tensor in tensors] for tensors in found]
"""


def test_the_layers_that_are_written_anew_give_torchs_numbers(kernel):
    kernel.run(LAYERS)
    kernel.run("%%tpu_train --out ours\nours = numbers('cuda')")
    kernel.run("torch.testing.assert_close(ours, numbers('cpu'), atol=1e-5, rtol=1e-4)")
    assert kernel.value("len(ours)") == 13


def test_a_tpu_is_told_to_split_dropouts_random_bits_unless_the_user_has_chosen(kernel):
    flag = "--xla_tpu_spmd_rng_bit_generator_unsafe"
    kernel.run("from tpu_magic.backends.xla.single.program import libtpu_flags")
    assert kernel.value(f"libtpu_flags('--own=1'), libtpu_flags('{flag}=false')") == (
        f"--own=1 {flag}=true",
        f"{flag}=false",
    )
