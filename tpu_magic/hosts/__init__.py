"""The machines that cores run on. `host.py` is the contract; processes, descriptors and /proc stay behind it."""
