"""The torch_xla backend, and the only importer of torch_xla. Start with `profile.py` and `runtime.py`."""
