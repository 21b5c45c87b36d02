"""Stands in for Colab's package, which cannot be installed elsewhere."""
