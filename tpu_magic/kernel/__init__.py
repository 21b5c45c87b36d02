"""What needs the IPython shell: its namespace, its cells and its restart."""
