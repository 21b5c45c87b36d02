"""Makes virtual cores on the CPU behave like a TPU's under torch_xla. The launcher loads this only for them.

In the job process, `plugin.py` makes the real `xmp.spawn` start the processes and threads that a TPU would have. On
each core, `collectives.py` replaces torch_xla's native collectives, and `device.py` puts each into the lazy graph as a
custom call, whose Python handler `ffi.py` registers. Only then does a collective have a TPU's timing. The handlers have
an exchange of their own, since the host may be in `tpu.gather` while its device is steps behind.

The tensors travel through `ipc/exchange.py`, and not gloo: a collective must wait for ever when a peer returns or calls
something else, as on a TPU.

Start with `plugin.py`, and then read `device.py`.
"""
