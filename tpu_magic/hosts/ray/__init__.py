"""Runs the same job on every host of a pod, through Ray.

    kernel: RayHost ── driver: PodJob, FileSync, Reservation ── an actor on each host: HostAgent ── launcher

The whole pod is one `Host`, whose report has every core and every host's job process. So the monitor, the rescue and
the views are the same as on one machine.

- The kernel runs `host.py` and `install.py`. It never imports Ray, which ends a driver whose head has died.
- The driver (`driver.py`) is a process of its own. It reserves a slice (`reservation.py`, `slices.py`), sends each
  request to the hosts (`pod_job.py`), joins their reports (`merge_reports.py`) and copies files (`files/`).
- Each host has an actor (`actor.py`) with a host agent (`host_agent.py`), which drives a `LocalHost`. It keeps a copy
  of the notebook's files, and passes values between the hosts' cores (`exchange_server.py`). The driver reaches all of
  these with a `RemoteCall` (`remote_call.py`).

A map slot runs one job at a time. Slot 0 is the whole pod, and the others each run the items of a map.

Start with `host.py`, and follow a call through `driver.py` and `pod_job.py` to `host_agent.py`.
"""
