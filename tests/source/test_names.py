import ast
import tracemalloc

import pytest

from tpu_magic.source.names import analyse
from tpu_magic.source.usage import Usage


@pytest.mark.parametrize(
    ("source", "needed"),
    [
        ("a = a + b", "a b"),
        ("a = 1\nb = a", ""),
        ("a += 1", "a"),
        ("if c:\n  a = 1\nb = a", "c a"),
        ("if c:\n  a = 1\nelse:\n  a = 2\nb = a", "c"),
        ("for a in c:\n  b = a\nd = b", "c b"),
        ("with c as a:\n  b = a\nd = b", "c"),
        ("try:\n  a = c\nexcept E as e:\n  b = a, e", "c E a"),
        ("b = [a for a in c if a > d]\ne = a", "c d a"),
        ("def f(x=d):\n  return a, x, g()\ndef g():\n  return b\na = 1\nf()", "d b"),
        ("def f():\n  return a\nf()\na = 1", "a"),
        ("def unused():\n  return a", ""),
        ("class A(B):\n  k = c\n  def f(self):\n    return k\nA()", "B c k"),
        ("import a.b as c, d.e\nf = c, d, lambda x: x + g", "g"),
        ("match c:\n  case [a, *b]:\n    d = a, b", "c"),
    ],
)
def test_names_that_may_be_read_before_they_are_assigned(source, needed):
    assert set(analyse(ast.parse(source)).needed) == set(needed.split())


@pytest.mark.parametrize(
    ("source", "mode"),
    [
        ("import torch_xla as t\nt.launch(f)", "once"),
        ("from accelerate import notebook_launcher as go\ngo(f)", "once"),
        ("import lightning as L\nL.Trainer().fit(m)", "once"),
        ("from transformers import Trainer\nTrainer().train()", "cores"),
        ("import torch_xla\nrocket.launch()  # xmp.spawn\n'torch_xla.launch(f)'", "single"),
        ("import torch_xla\ndef unused():\n  torch_xla.launch(f)", "single"),
        ("from torch_xla import runtime\nruntime.use_spmd()", "spmd"),
        ("for x in tpu.loader(data, 8): tpu.step(optimizer)\ntpu.predict(tpu.replicate(model), data, 8)", "single"),
        ("import torch.distributed as dist\nfrom torch.utils.data import DistributedSampler", "single"),
        ("rank, world_size = 8, 2\nframe.rank()\nscores.gather(1, index)\nconfig.get('RANK')", "single"),
        ("if tpu.is_master: save()", "cores"),
        ("from tpu_magic import tpu as t\nt.gather(1)", "cores"),
        ("import torch_xla.runtime as xr\nxr.global_ordinal()", "cores"),
        ("import torch_xla.core.xla_model as xm\nxm.optimizer_step(optimizer)", "cores"),
        ("import torch.distributed as dist\ndist.all_reduce(total)", "cores"),
        ("from torch.nn.parallel import DistributedDataParallel as DDP\nDDP(model)", "cores"),
        ("import torch\ntorch.utils.data.distributed.DistributedSampler(data)", "cores"),
        ("import accelerate\naccelerate.Accelerator()", "cores"),
        ("import os\nos.environ.get('WORLD_SIZE', 1)", "cores"),
    ],
)
def test_the_mode_that_auto_picks(source, mode):
    tree, usage = ast.parse(source), Usage()
    usage.add_tree(tree, {}, analyse(tree).unused)
    assert usage.mode({}) == mode


@pytest.mark.parametrize(
    ("source", "own"),
    [
        ("a = 1\nhelper()", True),
        ("helper()\na = 1", False),
        ("for a in data:\n  helper()", True),
        ("for a in data:\n  helper()\nother()", False),
        ("if c:\n  a = 1\nhelper()", False),
        ("if c:\n  a = 1\nelse:\n  a = 2\nhelper()", True),
        ("if c:\n  a = 1\nelse:\n  helper()\n  a = 2", False),
        ("try:\n  a = 1\nfinally:\n  helper()", False),
    ],
)
def test_whether_a_helper_gets_the_cells_own_value(source, own):
    assert ("a" in analyse(ast.parse(source)).needed["helper"]) == own


def test_the_memory_for_a_long_cell_grows_with_its_length():
    peaks = []
    for lines in (500, 2000):
        tree = ast.parse("\n".join(f"w{n} = v{n} + [1]" for n in range(lines)))
        tracemalloc.start()
        analyse(tree)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 6 * peaks[0]
