"""Runs jobs on one machine. This code runs in the kernel, or on a pod in each host agent.

`launcher_client.py` starts a launcher, which forks a job process for each attempt. No worker is a fork of the kernel,
since one CPU `backward()`, OpenMP operation or XLA call in it breaks every later fork. The launcher stays alive between
runs, because imports take most of a cold start. `sampler.py` reads the job's counters, events, output and processes
into reports.

Start with `host.py`.
"""
