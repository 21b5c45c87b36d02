"""From whatever is installed to a runtime that is proven to work."""
