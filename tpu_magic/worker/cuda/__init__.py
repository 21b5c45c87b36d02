"""Makes `cuda` mean the TPU, in the job process and on the cores. The notebook's own torch is never touched.

The launcher installs the patches, and they hold in every mode. `devices.py` maps the calls that take a device,
`queries.py` answers `torch.cuda`, `precision.py` maps autocast, `sparse.py` makes sparse tensors dense, and `files.py`
lets saved files load on a CPU. What they change is reported for the summary.

Earlier cells ran in the kernel, where the choice of a device fell on the CPU. `variables.py` corrects the variables
that hold that choice, and `mixing.py` moves the tensors that were placed by it.

Start with `devices.py`.
"""

from tpu_magic.worker.cuda import devices, files, precision, queries, sparse


def install() -> None:
    for part in (devices, queries, precision, sparse, files):
        part.install()
