"""Gives a pod's hosts the notebook's files, and brings back those that they write.

- `code_upload.py` chooses what is sent, in the kernel.
- `file_sync.py` copies in both directions, in the driver. Start here.
- `host_files.py` keeps the copy on each host, in its actor.
"""
