"""Feeds, seeds and steps a training. This runs on the cores, and the seeding of datasets also in loader workers.

Some modules do the work of the `tpu` object in `worker/api.py`. Start with `step.py`, and then `loader.py`.

- `step.py` has `tpu.step` and `tpu.gather`, and `predict.py` has `tpu.predict`.
- `loader.py` has `tpu.loader`, for which `data_split.py` divides the samples among the cores.
- `placement.py` and `device_loader.py` move models and batches to the device.

The others patch torch, and so also serve code that never uses `tpu`.

- `seeding.py` and `initial_weights.py` decide which random numbers are alike on all cores.
- `prefetch.py` loads the next batch while the cell waits for the device.
"""
