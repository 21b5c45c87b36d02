"""What the machine says about itself. Nothing here starts the XLA runtime."""
