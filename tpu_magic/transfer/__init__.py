"""Moving the notebook's names to the cores, and results back."""
