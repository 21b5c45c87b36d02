"""Makes `cuda` mean the TPU, in the processes of a run. The notebook's own torch is never touched.

`devices` maps the calls that take a device, `queries` answers `torch.cuda`, `precision` maps autocast, `sparse`
makes sparse tensors dense, and `files` lets saved files load on a CPU. They hold in every mode. Each reports what it
has changed, for the summary.

Earlier cells ran in the kernel, where the choice of a device fell on the CPU. `variables` corrects the variables that
hold that choice, and `mixing` moves the tensors that were placed by it.
"""

from tpu_magic.worker.cuda import devices, files, precision, queries, sparse


def install() -> None:
    for part in (devices, queries, precision, sparse, files):
        part.install()
