"""The Host for this machine: a warm launcher, and the sampler that reads its job."""
