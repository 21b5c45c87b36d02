"""What runs in the launcher, the job process and the cores. It is handed a Runtime, and imports no backend."""
