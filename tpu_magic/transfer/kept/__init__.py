"""Keeps the notebook and kept cores in step, so that a later cell sends only what the cores lack.

Both sides may change their copy of an object between cells. So each object that both have goes by one key, made from
the path by which it was first reached (`transfer/object_graph.py`). A change then finds the copy however either side
reaches it. The kernel holds a digest of each of the object's parts, such as an attribute or a tensor's data. It holds
the object itself only while the notebook does, so `del` still frees the RAM.

1. Before a cell, the kernel follows what the cell reads, and all that it may reach from there (`known_variables.py`).
   A variable that the notebook has assigned anew is sent. An object that the cores have goes as its key, with a
   `PartUpdate` for the parts whose digests have changed. The rest stays as the cores have it.
2. Each core applies those updates in place (`diff.py`). All that the cell reaches then counts as an input
   (`baseline.py`), so the results come back as in any other run.
3. After the cell, the cores report their variables and keys, and core 0 what each variable leads to
   (`referenced_names.py`). New objects get the same keys on both sides, and the kernel takes new digests.

If the notebook does not take a cell's results, as after an error, the objects that the cell has changed are `ahead`.
The cores keep their state, except for parts that the notebook writes later. A digest misses a write that leaves the
notebook's value as it was, so `unseen_writes.py` also reads the code of ordinary cells. Where that cannot tell which
side is newer, the object is `doubted`, and a cell that uses it is refused until the user chooses.

`run/kept/sync.py` leads the kernel's side. Start there, and then read `Update` in `known_variables.py`.
"""
