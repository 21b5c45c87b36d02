"""Finds what a training loop changes besides its model and optimizer, such as a best score, for a checkpoint.

- `inventory.py` lists all that the loop can reach, and `stamps.py` and `digests.py` sum each part up.
- `loop_state.py` compares the parts with how they began. Start here.
- `loop_values.py` turns the changed ones into plain data, and puts them back at a resume.
"""
