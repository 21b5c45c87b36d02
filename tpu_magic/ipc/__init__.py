"""Carries data between the kernel, the launcher, the job process and the cores. All of them run this code.

`channels.py` has the memory files through which a job sends counters, events and output to the kernel, and the sockets
on which jobs and cells come down. `exchange.py` lets cores swap values with each other, on one host or across a pod.
What the counters and events mean is defined in `protocol/`.

Start with `Channels` in `channels.py`.
"""
