"""What this machine says about itself, and its files, signals and processes. Nothing here starts a runtime."""
