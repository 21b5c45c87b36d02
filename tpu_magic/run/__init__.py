"""Leads a run, which is one cell, script or call, from the request to the summary. All of this runs in the kernel.

A run goes through these steps, which `Runner.execute` has in code:

1. `request.py` packs the variables that the code reads, and builds a `Job` (which cores) and a `Cell` (what they run).
2. `core_source.py` says where the cores come from: new ones, kept ones (`kept/`), or one chip of a map (`map.py`).
3. `attempts.py` runs the cell on a `CoreGroup` (`core_group.py`), which polls the Host and gives each report to the
   Monitor. The Monitor's decisions go to the screen, the record and the trackers (`reporting/`).
4. If the cell ends early, `stopping/` rescues the weights, and `retries.py` says whether another attempt follows.
5. `results/` puts the results into the notebook, and words the summary.

`session.py` holds what lasts from one run to the next, and picks the backend. Cores are started and ended only through
the Host of `hosts/host.py`, so the same code serves one machine and a pod.

Start with `runner.py`.
"""
