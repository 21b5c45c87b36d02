"""Mode single on torch_xla: code for one GPU runs once, in the job's process, and uses all chips through SPMD.

`splitting` marks each batch as split by rows, and XLA's partitioner divides the work and adds the collectives.
`attention` and `norms` write the layers that it could not divide in another way, and `reading` joins the rows again for
the host. `graphs` ends the lazy graph where an expert would write a sync. `program` starts the mode, and hooks it into
torch. `worker/cuda` makes `cuda` mean the TPU, here as in every other mode.
"""
