"""Takes a run's results into the notebook, and says what has come back. This runs in the kernel.

During the attempts, `collect.py` notes which results and checkpoints the cores have written. Afterwards `apply.py` puts
the wanted ones into the notebook, and `summary.py` words the outcome. `absent.py` remembers what did not come back, to
explain a later NameError. The writing and loading are in `transfer/to_notebook/`.

Start with `apply.py`.
"""
