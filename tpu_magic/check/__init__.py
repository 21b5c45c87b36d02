"""Examines files without running anything: a notebook for `tpu-magic check`, a log for `explain`."""
