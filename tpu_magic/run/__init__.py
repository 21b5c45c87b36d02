"""The kernel's side of a run: the launcher, the attempts and their outcome."""
