"""All that needs the IPython shell: the magics, its namespace, the buttons outside a run, and its restart."""
