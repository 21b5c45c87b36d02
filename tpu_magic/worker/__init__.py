"""Code that runs in the launcher, the job and the cores. It imports no IPython."""
