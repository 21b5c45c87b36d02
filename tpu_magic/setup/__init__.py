"""Gets a machine or a pod ready to train, for `%tpu_setup`, and reports on it, for `%tpu_doctor`.

This runs in the kernel. A setup inspects the packages and chips, asks the backend's profile for a plan, and has
`install/` carry that out. It then runs the probe of `run/probe.py`, a small calculation on every core. The first plan
accepts versions that are likely to work. If the probe fails because of them, a second plan installs the exact ones.

Start with `setup.py`. `pod_setup.py` has the steps for `--ray`, and `review.py` those that both share. `doctor.py`
inspects without changing anything.
"""
