"""The life of a run and of a setup, as the kernel leads them. Start with `runner.py`."""
