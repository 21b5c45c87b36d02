"""Brings a cell's results into the notebook's own objects. A core writes them, and the kernel loads them.

Binding `model` to a trained copy would leave an optimizer, or any other alias in the notebook, with the old weights. So
an input that the cell has changed is updated in place. That takes five steps, of which the last two are the kernel's:

1. Numbering. The pickler of the inputs and its unpickler number the objects alike (`transfer/object_graph.py`), so a
   number names both an original and its copy. An object that can change is a node.
2. Finding changes (`find_changes.py`). The core takes a digest of each input before and after the cell. For a large
   buffer it asks only which pages were written, so unchanged data are neither copied nor read. Inputs that share a
   changed node form a group, which the notebook takes as a whole.
3. Writing (`selection.py`, `write.py`, `result_pickler.py`). Each new value and changed input gets its own pickle, so
   a failure costs only that result and those tied to it. A node is written with its number and a recipe for its state.
   An object that an earlier result has is borrowed from it, so it stays shared. The notebook's classes go by number,
   so the kernel's are not replaced. `manifest.py` lists the results, and where each lies.
4. Loading (`load.py`). A changed node loads as the notebook's original, and its new state waits as a patch, so nothing
   has changed yet. If the original is gone, as after a restart, or cannot take that state, the recipe builds a copy.
5. Patching (`update_in_place.py`). Each patch first says how to undo it. If one fails, all are undone.

Results go to disk, so that they outlive the kernel and may exceed its RAM. If the disk is full, they go to a memory
file. `worker/results.py` leads the core's side. `record/results.py` leads the kernel's, and binds the variables.

Start with `Selection.write` in `selection.py`, and then read `Loader.node` in `load.py`.
"""
