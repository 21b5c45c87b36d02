"""The format of a checkpoint, for the cores that write it and the kernel that offers it. See docs/formats.md."""
