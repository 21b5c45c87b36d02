"""Runs the debugger on a core. The kernel's side of it is `run/debug_console.py`.

- `debugger.py` decides where a core stops, and passes the debugger's lines to and from the kernel. Start here.
- `core_pdb.py` adapts IPython's debugger, and is imported only once a core has stopped.
"""
