"""The libraries that drive a TPU. Each has a `Profile` for the kernel and a `worker.runtime.Runtime` for cores."""
