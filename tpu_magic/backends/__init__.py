"""Adapts the two libraries that can drive a TPU: torch_xla in `xla/`, and TorchTPU in `torch_tpu/`.

Each backend has two halves. Its `Profile` runs in the kernel and imports no torch: it plans the packages, builds the
workers' environment, and guards the kernel against taking the chips. Its `Runtime`, whose contract is in
`worker/runtime.py`, is loaded by the launcher and used by the job process and the cores: it starts the cores, and hooks
into their steps, reads and collectives. On a pod, each host agent has a `Profile` too.

Start with `profile.py`, and then read one backend's `profile.py` and `runtime.py`. `environment.py` and
`unload_torch_tpu.py` serve both backends.
"""
