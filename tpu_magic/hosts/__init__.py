"""Starts, reads and ends the processes of a job, on this machine or on a pod.

The kernel sees only the `Host` of `host.py`: it starts a job, submits cells, and polls for reports of plain data. A
job's processes, descriptors and /proc readings stay behind that contract. `local/` implements it for one machine, and
`ray/` for a pod, where each host runs a `LocalHost` of its own.

Start with `host.py`, and then read `local/host.py`.
"""
