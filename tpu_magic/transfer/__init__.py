"""Moves Python objects between the notebook and the cores. One half of each transfer runs in the kernel, one on a core.

- `to_cores/` sends a cell its inputs.
- `to_notebook/` brings the results back, into the notebook's own objects.
- `kept/` keeps the notebook and kept cores in step over several cells.

All three build on the modules here. `pickling.py` extends cloudpickle so that the data of large tensors and arrays stay
outside the pickle's stream, and `pickle_file.py` lays those out for the cores to map. `cpu_pickling.py` also moves
tensors off the device. `object_graph.py` matches an object with its copy on the other side, and `models.py` finds
models and optimizers under their wrappers. `secret_search.py` and `secret_filter.py` keep secrets out of stored files.

Stored pickles name functions of this package, so read `moved_modules.py` before you move or rename one.

Start with `to_cores/pack.py`, and then read `to_notebook/__init__.py`.
"""
