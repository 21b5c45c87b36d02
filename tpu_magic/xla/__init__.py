"""The only importer of torch_xla."""
