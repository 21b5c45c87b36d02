"""The channels between the kernel, the launcher and the cores of one machine."""
