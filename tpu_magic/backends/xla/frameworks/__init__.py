"""Makes training frameworks run unchanged on torch_xla's cores.

`accelerate.py`, `hugging_face.py` and `lightning.py` each end in a table, `ADAPTERS`, from a function of the framework
to its wrapper. None of them imports its framework. `pytorch.py` mends parts of torch itself. The launcher installs the
wrappers, and they act in the job process and on the cores.

Start with `install.py`, and read each adapter from its table.
"""
