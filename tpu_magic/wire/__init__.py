"""All that the kernel and the workers share."""
